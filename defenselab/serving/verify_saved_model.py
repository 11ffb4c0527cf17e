"""Runs an export on a CPU without XLA: python verify_saved_model.py EXPORT INPUTS.npz OUTPUTS.npz

It is a script, and must import nothing from this project.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf


def main(export: str, inputs: str, outputs: str) -> None:
    tf.config.set_visible_devices([], "GPU")
    if sys.platform == "linux":  # tensorflow::DisableXlaCompilation(), which TF Serving calls at startup.
        ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))[
            "_ZN10tensorflow21DisableXlaCompilationEv"
        ]()
    signatures, levels = tf.saved_model.load(export).signatures, np.load(inputs)["levels"]
    predictions = {
        "serving_default": signatures["serving_default"](images=levels / np.float32(255)),
        "predict_bytes": signatures["predict_bytes"](image_bytes=tf.stack([tf.io.encode_png(x) for x in levels])),
    }
    if "certify" in signatures:
        predictions["certify"] = signatures["certify"](images=levels / np.float32(255))
    np.savez(outputs, **{name: prediction["probabilities"] for name, prediction in predictions.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
