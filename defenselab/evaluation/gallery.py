"""A few of the adversarial examples, as images for the report."""

import base64
import itertools

import numpy as np

from defenselab.data.images import encode_png
from defenselab.defenses.preprocessor import find_preprocessor
from defenselab.evaluation.state import EvaluationState
from defenselab.report.report import Example

_EXAMPLE_COUNT = 6


def select_examples(state: EvaluationState) -> list[Example]:
    """Takes examples from each attack in turn, so that the weakest does not fill the page."""
    by_attack: dict[int, list[tuple[int, np.ndarray]]] = {}
    for indices, images in state.iterate_examples():
        by_attack.setdefault(
            state.broken_by[indices[0]], list(zip(indices, images[:_EXAMPLE_COUNT].copy(), strict=False))
        )
    interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_attack.values())))
    return [_create_example(state, index, image) for index, image in itertools.islice(interleaved, _EXAMPLE_COUNT)]


def _create_example(state: EvaluationState, index: int, adversarial: np.ndarray) -> Example:
    def get_class_name(label: int) -> str:
        names = state.data.class_names
        return names[label] if 0 <= label < len(names) else str(label)

    clean = state.runner.read_images(np.array([index]))[0]
    difference = adversarial - clean
    images = {
        "clean": clean,
        "adversarial": adversarial,
        "difference": 0.5 + difference / (2 * np.abs(difference).max() or 1),
    }
    if (preprocessor := find_preprocessor(state.model.classifier)) is not None:
        images["filtered"] = np.asarray(preprocessor(adversarial[None]))[0]
    encoded = {name: base64.b64encode(encode_png(image)).decode() for name, image in images.items()}
    attack_name = state.rows[state.broken_by[index]].name
    return Example(get_class_name(state.labels[index]), get_class_name(state.predictions[index]), attack_name, encoded)
