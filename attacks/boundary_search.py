"""A decision-based attack: it needs only the predicted class."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from attacks import losses
from attacks.base import FixedBudgetAttack, check_minimums
from attacks.candidates import BestCandidates
from attacks.inputs import AttackInputs
from attacks.oracle import LossAndGradient, Oracle, Query
from attacks.probes import assign_tiles
from attacks.threats import Threat
from prefilter.backend import Tensor

_MAX_GROUP_VALUES = 2**19
_RANDOM_RAY_COUNT, _REFERENCE_RAY_COUNT = 192, 32


@dataclasses.dataclass(frozen=True)
class BoundarySearch(FixedBudgetAttack):
    """Estimates the normals of the decision boundaries around each image, and steps along them.

    Rays towards noise and towards the other images find a boundary point for each nearby class. There, the classes
    of random probes give the normal, as in HopSkipJump (Chen et al. 2020). Our probes are orthogonal to the current
    estimate, so on a flat boundary its error falls exponentially. A boundary is dropped once it is clearly too far.

    Attributes:
        queries: The most probes for each boundary, as a multiple of the image's dimension (at most about 4,096).
        boundaries: The most boundaries per image.
    """

    queries: float = 10
    boundaries: int = 9

    def __post_init__(self) -> None:
        check_minimums(self, queries=0.25, boundaries=1)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        best, rng = BestCandidates.create_empty(inputs), np.random.default_rng(seed)
        references = np.concatenate([model.sample, inputs.images])
        group_count = math.ceil(inputs.images.size / _MAX_GROUP_VALUES)
        for indices in np.array_split(np.arange(len(inputs)), min(group_count, len(inputs))):
            search = _Search(model, self.threat, inputs.select(indices), rng)
            if self.threat.radius > 0:
                search.refine(search.find_boundaries(references, self.boundaries), self.queries)
            best.update_best(indices, search.best)
        return best


@dataclasses.dataclass
class _Boundaries:
    """One row per boundary: its image's index, the class beyond it, a point on it and its unit normal."""

    owners: np.ndarray
    classes: np.ndarray
    points: np.ndarray
    normals: np.ndarray

    def select(self, mask: np.ndarray) -> "_Boundaries":
        return _Boundaries(*(array[mask] for array in vars(self).values()))


class _Search:
    """Images are flattened. Boundary points keep a distance of `probe_size` from 0 and 1, so no probe is clipped."""

    def __init__(self, model: Oracle, threat: Threat, inputs: AttackInputs, rng: np.random.Generator) -> None:
        self.model, self.threat, self.inputs, self.rng = model, threat, inputs, rng
        self.best, self.shape = BestCandidates.create_empty(inputs), inputs.images.shape[1:]
        self.probe_size = np.float32(min(threat.get_pixel_budget(self.shape) / 2, 0.1))
        self.anchors = self._clip(inputs.images.reshape(len(inputs), -1))

    def _clip(self, points: np.ndarray) -> np.ndarray:
        return np.clip(points, self.probe_size, 1 - self.probe_size)

    def _predict(self, points: np.ndarray) -> np.ndarray:
        images = np.clip(points, 0, 1, dtype=np.float32).reshape(-1, *self.shape)
        return losses.predict_array_classes(self.model.compute_logits(images))

    def _bisect(
        self, path: Callable[[np.ndarray], np.ndarray], labels: np.ndarray, steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns where in [0, 1] each path leaves its label, and the class there: the label if it never does."""
        high = np.ones((len(labels), 1), np.float32)
        classes = self._predict(path(high))
        for step in range(1, steps + 1):
            middle_classes = self._predict(path(high - np.float32(2.0**-step)))
            has_left = middle_classes != labels
            high[has_left] -= np.float32(2.0**-step)
            classes = np.where(has_left, middle_classes, classes)
        return high, classes

    def _bisect_segments(
        self, starts: np.ndarray, ends: np.ndarray, labels: np.ndarray, steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        spans = ends - starts
        fractions, classes = self._bisect(lambda fraction: starts + fraction * spans, labels, steps)
        return starts + fractions * spans, classes

    def _evaluate_candidates(self, owners: np.ndarray, candidates: np.ndarray, margins: np.ndarray) -> None:
        """A failure gets a margin in (-1, 0), from its estimated fraction of the way to the boundary."""
        predictions = self._predict(candidates)
        margins = np.where(predictions != self.inputs.labels[owners], 1, np.clip(margins, -1, -1e-6))
        order = np.argsort(margins)  # Of the rows of one image, the last is stored.
        self.best.update_best(owners[order], BestCandidates(candidates[order], predictions[order], margins[order]))

    def find_boundaries(self, references: np.ndarray, count: int) -> _Boundaries:
        """Takes classes alternately from the two kinds of ray, nearest crossing first."""
        images, found = self.inputs.images, []
        anchors = np.asarray(self.threat.project(images, self.anchors.reshape(images.shape)))
        self._evaluate_candidates(np.arange(len(images)), anchors, np.full(len(images), -1.0))
        for index in np.flatnonzero(self.best.margins <= 0):
            tiles, label, anchor = assign_tiles(self.shape, self.rng), self.inputs.labels[index], self.anchors[index]
            noise = self.rng.integers(0, 2, (_RANDOM_RAY_COUNT, tiles.max() + 1), np.uint8)[:, tiles]
            others = references[self.rng.permutation(len(references))[:_REFERENCE_RAY_COUNT]].reshape(-1, len(anchor))
            crossings = []
            for ends in (self._clip(noise.astype(np.float32)), self._clip(others)):
                ends = ends[self._predict(ends) != label]
                points, classes = self._bisect_segments(anchor, ends, np.full(len(ends), label), 7)
                order = np.argsort(np.linalg.norm(points - anchor, axis=1))
                nearest = order[np.sort(np.unique(classes[order], return_index=True)[1])]
                crossings += [(rank, classes[ray], points[ray]) for rank, ray in enumerate(nearest)]
            points_by_class: dict[int, np.ndarray] = {}
            for _, boundary_class, point in sorted(crossings, key=lambda crossing: crossing[0]):
                points_by_class.setdefault(boundary_class, point)
            found += [(index, point) for point in list(points_by_class.values())[:count]]
        owners = np.array([index for index, _ in found], int)
        ends = np.reshape([point for _, point in found], (len(found), self.anchors.shape[1])).astype(np.float32)
        points, classes = self._bisect_segments(self.anchors[owners], ends, self.inputs.labels[owners], 14)
        return _Boundaries(owners, classes, points, _normalize(points - self.anchors[owners]))

    def refine(self, boundaries: _Boundaries, probes_per_dimension: float) -> None:
        for round_index in range(1, math.ceil(4 * probes_per_dimension) + 1):
            boundaries = boundaries.select(self.best.margins[boundaries.owners] <= 0)
            if not len(boundaries.owners):
                return
            self._update_normals(boundaries)
            images = self.inputs.images[boundaries.owners]
            candidates = np.asarray(self.threat.maximize_linear(images, boundaries.normals.reshape(images.shape)))
            self._move_points(boundaries, candidates.reshape(len(images), -1))
            gain, required = (
                ((points.reshape(len(images), -1) - images.reshape(len(images), -1)) * boundaries.normals).sum(axis=1)
                for points in (candidates, boundaries.points)
            )
            progress = gain / np.maximum(required, 1e-12)
            self._evaluate_candidates(boundaries.owners, candidates, progress - 1)
            # Half of the expected alignment of an estimate bounds how much nearer the boundary can still get.
            alignment = math.sqrt(1 - math.exp(-0.06 * round_index))
            boundaries = boundaries.select((round_index < 4) | (progress > 0.8 * alignment))

    def _update_normals(self, boundaries: _Boundaries) -> None:
        """Estimates the direction of each normal's error from probes, and its size by bisecting an angle."""
        tiles, labels = assign_tiles(self.shape, self.rng), self.inputs.labels[boundaries.owners]
        probe_count = max((tiles.max() + 1) // 4, 16)
        probes = (2 * self.rng.integers(0, 2, (probe_count, tiles.max() + 1), np.int8) - 1).astype(np.float32)
        corrections = np.zeros_like(boundaries.normals)
        for block in np.array_split(probes, math.ceil(probe_count * len(tiles) / _MAX_GROUP_VALUES)):
            block, size = (
                block[:, tiles] * (0.8 * self.probe_size),
                max(_MAX_GROUP_VALUES // (len(block) * len(tiles)), 1),
            )
            for rows in (slice(start, start + size) for start in range(0, len(labels), size)):
                normals = boundaries.normals[rows, None]
                points = boundaries.points[rows, None] + block - (block @ normals.transpose(0, 2, 1)) * normals
                classes = self._predict(points).reshape(len(points), -1)
                signs = (classes == boundaries.classes[rows, None]).astype(np.float32) - (classes == labels[rows, None])
                corrections[rows] += (signs - signs.mean(axis=1, keepdims=True) * np.abs(signs)) @ block
        normals = boundaries.normals
        corrections = _normalize(corrections - (corrections * normals).sum(axis=1, keepdims=True) * normals)
        radius = np.float32(self.probe_size * math.sqrt(len(tiles)) / 3)

        def rotate_outward(fractions: np.ndarray) -> np.ndarray:
            angles = (1 - fractions) * np.float32(math.pi / 2)
            return boundaries.points + radius * (np.cos(angles) * corrections - np.sin(angles) * normals)

        angles = (1 - self._bisect(rotate_outward, labels, 9)[0]) * np.float32(math.pi / 2)
        boundaries.normals = _normalize(np.cos(angles) * normals + np.sin(angles) * corrections)

    def _move_points(self, boundaries: _Boundaries, candidates: np.ndarray) -> None:
        """Moves each point to where the ray through its candidate crosses, unless that is another known boundary."""
        owners, anchors = boundaries.owners, self.anchors[boundaries.owners]
        steps = candidates - self.inputs.images[owners].reshape(len(owners), -1)
        distances = np.linalg.norm(boundaries.points - anchors, axis=1, keepdims=True)
        labels = self.inputs.labels[owners]
        points, classes = self._bisect_segments(
            anchors, self._clip(anchors + 1.5 * distances * _normalize(steps)), labels, 15
        )
        is_known = np.isin(
            owners * self.model.class_count + classes, owners * self.model.class_count + boundaries.classes
        )
        should_move = (classes != labels) & ((classes == boundaries.classes) | ~is_known)
        boundaries.points[should_move], boundaries.classes[should_move] = points[should_move], classes[should_move]


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-20))


@dataclasses.dataclass(frozen=True)
class BoundaryNormalGradient:
    """A gradient estimator for labels alone: the direction to the nearest boundary that `search` finds."""

    search: BoundarySearch

    def __call__(self, model: Oracle, loss_function: losses.Loss, query: Query, seed: Tensor) -> LossAndGradient:
        images, labels = np.asarray(query.images), np.asarray(query.labels)
        logits = model.compute_logits(images)
        best = self.search.search(model, AttackInputs(images, labels, labels, logits), int(np.abs(seed)[0]))
        result = logits, np.maximum(best.margins, -1), best.images - images, np.zeros(len(images), bool)
        return LossAndGradient(*map(ops.convert_to_tensor, result))
