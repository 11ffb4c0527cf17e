"""Computes the ordered dither's certificates over a dataset, for `certify` and for the audit's lower bound."""

import numpy as np
from keras import ops

import halftone
from defenselab.defenses.preprocessor import find_certified_vote
from defenselab.evaluation.runner import AttackRunner, concatenate_chunks
from defenselab.storage.cache import Arrays
from prefilter import backend
from prefilter.backend import Tensor

_CHUNK_SIZE = 32


def certify_vote(runner: AttackRunner, vote: halftone.OrderedDitherVote) -> Arrays:
    """Returns each image's "predictions", and its "radii", which are -1 where the prediction is wrong."""

    def certify_batch(images: Tensor) -> tuple[Tensor, Tensor]:
        votes = vote.count_votes(images)
        return ops.argmax(votes, axis=1), vote.compute_radii(votes)

    compiled = backend.compile(certify_batch, exact=True)

    def compute(indices: np.ndarray, _: int) -> Arrays:
        predictions, levels = backend.to_numpy(compiled(runner.read_images(indices)))
        return {
            "predictions": predictions,
            "radii": np.where(predictions == runner.labels[indices], levels / 255, -1.0),
        }

    return concatenate_chunks(runner.map_chunks("certificates", compute, _CHUNK_SIZE))


def compute_radii(runner: AttackRunner) -> np.ndarray | None:
    """Returns None for a model that has no L1 certificate."""
    vote = find_certified_vote(runner.model.classifier)
    return certify_vote(runner, vote)["radii"] if vote else None
