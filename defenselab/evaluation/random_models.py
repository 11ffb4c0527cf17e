"""Scores a random model. One misclassified query among thousands says nothing about it, so draws are averaged."""

import numpy as np

from attacks import EOT, PGD, Attack, Oracle, Transfer
from attacks.losses import compute_margin, predict_array_classes
from defenselab.evaluation.presets import AttackContext
from defenselab.evaluation.runner import Chunk
from defenselab.evaluation.state import MISCLASSIFIED, NOT_BROKEN, EvaluationState
from defenselab.storage.cache import Arrays

SEARCH_DRAWS, SELECTION_DRAWS, SCORING_DRAWS = 4, 16, 32
PROTOCOL = (
    f"The model is random. The attacks targeted its mean logits over {SEARCH_DRAWS} draws. For each image, the input "
    f"with the lowest accuracy over {SELECTION_DRAWS} draws was selected, and both accuracies are means over "
    f"{SCORING_DRAWS} new draws."
)


def score_on_new_draws(
    state: EvaluationState, context: AttackContext, model: Oracle, is_attacked: bool
) -> tuple[float, float]:
    """Returns the expected clean and robust accuracy of `model`. `state` holds the search on its expectation."""
    found = {
        index: image
        for indices, images in state.iterate_examples()
        for index, image in zip(indices, images, strict=True)
    }
    # The search stops at the boundary, where half of the draws are still correct. These go on past it.
    attacks: list[Attack] = [EOT(PGD(state.threat, 20, loss=loss), 2) for loss in ("ce", "margin") if is_attacked]
    attacks += [Transfer(attack, surrogate) for attack in attacks[:1] for surrogate in context.surrogates.values()]

    def measure_draws(images: np.ndarray, labels: np.ndarray, seeds: range) -> tuple[np.ndarray, np.ndarray]:
        """Returns each image's accuracy and mean margin."""
        draws = [model.compute_logits(images, seed) for seed in seeds]
        accuracy = np.mean([predict_array_classes(logits) == labels for logits in draws], axis=0)
        return accuracy, np.mean([compute_margin(logits, labels, labels, False) for logits in draws], axis=0)

    def measure(chunk: Chunk) -> Arrays:
        clean, labels, seed = (
            chunk.inputs.images,
            chunk.inputs.labels,
            1000 * (state.runner.seed + 1 + int(chunk.indices[0])),
        )
        searched = np.stack([found.get(index, image) for index, image in zip(chunk.indices, clean, strict=True)])
        candidates = [clean, searched, np.asarray(state.threat.project(clean, 2 * searched - clean))]
        candidates += [np.asarray(attack.search_with_output(state.model, chunk.inputs, seed)[1]) for attack in attacks]
        selection_seeds, scoring_seeds = (
            range(seed, seed + SELECTION_DRAWS),
            range(seed + 100, seed + 100 + SCORING_DRAWS),
        )
        accuracies, margins = np.stack(
            [measure_draws(images, labels, selection_seeds) for images in candidates], axis=1
        )
        selected = np.stack(candidates)[np.lexsort((-margins, accuracies), axis=0)[0], np.arange(len(clean))]
        return {
            name: measure_draws(images, labels, scoring_seeds)[0]
            for name, images in (("clean", clean), ("robust", selected))
        }

    scores = state.runner.run("new draws", None, measure)
    # An image is listed as robust only if most draws agree.
    state.broken_by[(state.broken_by == NOT_BROKEN) & (scores["robust"] < 0.5)] = MISCLASSIFIED
    return float(scores["clean"].mean()), float(min(scores["robust"].mean(), scores["clean"].mean()))
