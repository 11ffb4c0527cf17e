"""The two ports on all the photos (see [Reproducing](reproducing.md)), and the time to load one that is cached."""

from collections.abc import Iterator

import defenselab
from attacks import Oracle
from benchmarks import inputs
from benchmarks.timing import format_number, time_call
from defenselab.config import DataConfig
from defenselab.data import imagenet, sources
from defenselab.data.classes import match_classes
from defenselab.data.images import ResizeAndCenterCrop
from prefilter import pixels


def _measure_row(name: str) -> list[str]:
    data = sources.load_test(DataConfig(dataset=str(inputs.get_data_path("photos"))), ResizeAndCenterCrop(299, 299))
    data = match_classes(data, imagenet.get_wordnet_ids(), 1000)
    images = pixels.to_float_images(data.read())
    loading, model = time_call(lambda: defenselab.load_model(name))
    seconds, logits = time_call(lambda: Oracle(model, images).compute_logits(images))
    is_correct = f"{(logits.argmax(axis=1) == data.labels).sum()} of {len(data)}"
    return [f"`{name}`", is_correct, f"{loading:.1f}", format_number(1000 * seconds / len(data))]


def measure_rows() -> Iterator[list[str]]:
    yield ["Model", "Right", "Load, s", "Per image, ms"]
    yield from map(_measure_row, ("inception_v3", "inception_resnet_v2"))
