"""TF Serving's warm-up file: a TFRecord of PredictionLog messages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from defenselab.serving.signatures import INPUT_NAMES


def write_warmup_requests(assets_extra: Path, model_name: str, batches: Mapping[str, Any]) -> None:
    """`batches` holds one input for each signature."""
    with tf.io.TFRecordWriter(str(assets_extra / "tf_serving_warmup_requests")) as writer:
        for signature, batch in batches.items():
            inputs = {INPUT_NAMES[signature]: tf.make_tensor_proto(batch)}
            request = {"model_spec": {"name": model_name, "signature_name": signature}, "inputs": inputs}
            writer.write(PredictionLog(predict_log={"request": request}).SerializeToString())
