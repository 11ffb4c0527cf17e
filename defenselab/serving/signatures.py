"""The signatures that an export serves, in plain TensorFlow operations."""

from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from attacks.outputs import Classifier
from defenselab.data.images import ResizeAndCenterCrop
from defenselab.defenses.preprocessor import find_certified_vote
from defenselab.serving.decoding import decode_image
from prefilter import backend

# Signature -> its input. TF Serving's REST interface treats a name that ends in _bytes as binary.
INPUT_NAMES = {"serving_default": "images", "predict_bytes": "image_bytes"}


def write_saved_model(
    model: keras.Model,
    compute_logits: Classifier,
    transform: ResizeAndCenterCrop,
    class_names: Sequence[str],
    path: Path,
) -> None:
    vote = find_certified_vote(model)

    def create_outputs(logits: tf.Tensor) -> dict[str, tf.Tensor]:
        classes = tf.argmax(logits, axis=1)
        labels = tf.gather(tf.constant(list(class_names)), classes)
        return {"classes": classes, "probabilities": tf.nn.softmax(logits), "labels": labels}

    def predict(images: tf.Tensor) -> dict[str, tf.Tensor]:
        # Calling the vote's layer would also compute its surrogate for gradients.
        return create_outputs(vote.compute_scores(vote.count_votes(images)) if vote else compute_logits(images))

    def predict_floats(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return predict(_check_range(images))

    def certify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        assert vote
        votes = vote.count_votes(_check_range(images))
        radii = tf.cast(tf.cast(vote.compute_radii(votes), tf.float64) / 255, tf.float32)
        return {**create_outputs(vote.compute_scores(votes)), "radii": radii}

    def predict_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        spec = tf.TensorSpec(transform.shape, tf.uint8)
        levels = tf.map_fn(lambda data: decode_image(data, transform), image_bytes, fn_output_signature=spec)
        return predict(backend.to_float_pixels(levels))

    archive = keras.export.ExportArchive()
    archive.track(model)
    image_specs = [tf.TensorSpec((None, *transform.shape), tf.float32, "images")]
    archive.add_endpoint("serving_default", predict_floats, image_specs)
    if vote:
        archive.add_endpoint("certify", certify, image_specs)
    archive.add_endpoint("predict_bytes", predict_bytes, [tf.TensorSpec((None,), tf.string, "image_bytes")])
    archive.write_out(str(path), verbose=False)
    _remove_xla_requirement(path)


def _check_range(images: tf.Tensor) -> tf.Tensor:
    check = tf.Assert(tf.reduce_all((images >= 0) & (images <= 1)), ["Expected pixels in [0, 1]."])
    with tf.control_dependencies([check]):
        return tf.identity(images)


def _remove_xla_requirement(directory: Path) -> None:
    """Keras marks grouped convolutions for XLA, which stock TF Serving refuses on a CPU.

    TensorFlow's own kernel runs them if they are not fused with a bias, which `_noinline` prevents.
    """
    path = directory / "saved_model.pb"
    content = path.read_bytes()
    if b"_XlaMustCompile" not in content:
        return
    saved_model = SavedModel.FromString(content)
    for function in saved_model.meta_graphs[0].graph_def.library.function:
        for definition in (function, *function.node_def):
            if "_XlaMustCompile" in definition.attr:
                definition.attr["_noinline"].b = True
                del definition.attr["_XlaMustCompile"]
    path.write_bytes(saved_model.SerializeToString())
    (directory / "fingerprint.pb").unlink(missing_ok=True)  # Optional, and it describes the unedited graph.
