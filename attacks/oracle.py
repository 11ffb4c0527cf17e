"""An attack's access to a classifier: compiled once, never modified, and with every query counted."""

import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from attacks import outputs
from attacks.losses import Loss
from attacks.outputs import Classifier
from attacks.threats import PIXEL_AXES
from prefilter import backend, random
from prefilter.backend import Tensor
from prefilter.errors import InputError
from prefilter.keras_internals import VariableScope

# On TensorFlow's CPU path, tracing a model costs about as much as the overhead of this many eager calls.
_CALLS_PER_TRACE = 8
_logger = logging.getLogger(__name__)


class Query(NamedTuple):
    images: Tensor
    labels: Tensor
    targets: Tensor


class LossAndGradient(NamedTuple):
    """The classifier at one batch. Non-finite entries of `gradient` are replaced by zero."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor
    has_nonfinite_gradient: Tensor


# (model, loss function, query, seed) -> result
GradientEstimator: TypeAlias = Callable[["Oracle", Loss, Query, Tensor], LossAndGradient]


@dataclasses.dataclass
class QueryCounter:
    """Counts images, not batches."""

    forward: int = 0
    backward: int = 0
    nonfinite_masks: list[Tensor] = dataclasses.field(default_factory=list)

    def collect_nan_gradients(self) -> int:
        """Counts the non-finite gradients since the last call. Counting at each step would wait for the device."""
        masks, self.nonfinite_masks = self.nonfinite_masks, []
        return sum(int(np.asarray(mask).sum()) for mask in masks)


def differentiate_loss(classifier: Classifier, loss_function: Loss, query: Query) -> LossAndGradient:
    def compute_loss(images: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        logits = ops.cast(classifier(images), "float32")
        loss = loss_function(logits, query.labels, query.targets)
        return loss, (logits, loss)

    (logits, loss), gradient = backend.value_and_grad(compute_loss, query.images)
    is_finite = ops.isfinite(gradient)
    return LossAndGradient(logits, loss, ops.where(is_finite, gradient, 0.0), ~ops.all(is_finite, PIXEL_AXES))


def get_default_batch_size(image_shape: tuple[int, ...]) -> int:
    is_small = image_shape[0] * image_shape[1] <= 64 * 64
    return (256 if is_small else 32) if backend.has_accelerator() else (128 if is_small else 8)


class Oracle:
    """Wraps a classifier for attacks. Pass one in place of the classifier to compile only once.

    Keras weights are read at every call; Python attributes are fixed at the first.

    Args:
        classifier: A PyTorch module, or any callable from a batch of images to logits or probabilities.
        images: A sample of the inputs to come. No batch will be larger than it.
        batch_size: The most images per pass. The default depends on their size and the device.
        passes: The passes per image, if `images` are all the inputs. For only a few, nothing is compiled.

    Attributes:
        scores_function: The classifier, with a single output expanded to two classes.
        has_softmax: The classifier returns probabilities, from which `logits_function` recovers logits.
        is_random: The classifier gave different outputs for the same input.
    """

    def __init__(
        self, classifier: Classifier, images: np.ndarray, batch_size: int | None = None, passes: float = math.inf
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"Expected a `batch_size` of at least 1. Received {batch_size}.")
        self.batch_size = min(batch_size or get_default_batch_size(images.shape[1:]), len(images))
        self.classifier, self.counter = outputs.wrap_torch_module(classifier), QueryCounter()
        self.scores_function = self.classifier
        self.estimator: GradientEstimator = Oracle.compute_exact_gradient
        self.sample, sample = images[: self.batch_size], images[: min(self.batch_size, 8)]
        is_brief = backend.supports_dynamic_batch_size() and passes * len(images) <= _CALLS_PER_TRACE * self.batch_size
        first = self._initialize_function(sample, is_brief)
        if first.shape[1:] in ((), (1,)):
            self.scores_function = outputs.expand_binary_output(self.classifier, sample)
            first = self._initialize_function(sample, is_brief)
        if first.ndim != 2 or first.shape[1] < 2:
            raise InputError(
                f"Expected the classifier to return (batch, classes) logits, with two classes or more. "
                f"Received shape {first.shape}."
            )
        self.class_count: int = first.shape[1]
        self.is_random = any(_outputs_differ(first, self.compute_logits(sample, seed)) for seed in (1, 2, 3))
        # One row of logits can sum to 1 by chance, so a second, unrelated input must do so too.
        self.has_softmax = outputs.are_probabilities(first) and outputs.are_probabilities(
            self.compute_logits(0.9 - 0.7 * sample)
        )
        if self.has_softmax:
            if is_brief:
                self._initialize_function(sample, is_brief=False)
            function = (
                outputs.remove_softmax(self.scores_function, sample, self.class_count) if self.is_compiled else None
            )
            self._set_function(function or self._compute_log_probabilities, self.is_compiled)

    @property
    def is_direct(self) -> bool:
        """Whether the classifier's own output is used as the logits."""
        return not self.has_softmax and self.scores_function is self.classifier

    def _compute_log_probabilities(self, images: Tensor) -> Tensor:
        return outputs.compute_log_probabilities(outputs.call_for_inference(self.scores_function, images))

    def _initialize_function(self, sample: np.ndarray, is_brief: bool) -> np.ndarray:
        """Compiles the classifier if that preserves its behavior, and returns its outputs for `sample`."""
        self._set_function(self.scores_function, is_compiled=False)
        if is_brief:
            return self.compute_logits(sample)
        reason = "would freeze its unseeded randomness"
        if isinstance(self.classifier, keras.Layer) or not _outputs_differ(*map(self.compute_logits, [sample] * 2)):
            try:
                self._set_function(self.scores_function, is_compiled=True)
                return self.compute_logits(sample)
            except Exception as error:  # An error that is unrelated to tracing is raised again by the eager call.
                self._set_function(self.scores_function, is_compiled=False)
                reason = f"raised {type(error).__name__}"
        logits = self.compute_logits(sample)
        _logger.warning("The model runs eagerly, because compiling it %s.", reason)
        return logits

    def _set_function(self, function: Classifier, is_compiled: bool) -> None:
        self.logits_function = functools.partial(outputs.call_for_inference, function)
        self.is_compiled = is_compiled
        self._exact_forward = self.compile_function(self.call_seeded, exact=True)
        self._fast_forward = (
            self.compile_function(self.call_seeded) if backend.has_accelerator() else self._exact_forward
        )
        self._gradient_functions: dict[Loss, Callable[..., LossAndGradient]] = {}

    def call_seeded(self, images: Tensor, seed: Tensor) -> Tensor:
        """Returns the logits, uncompiled and uncounted, with any random layers seeded from `seed`."""
        with VariableScope(reseed=functools.partial(random.fold_seed, seed)):
            return self.logits_function(images)

    def compile_function(self, function: Callable[..., Any], exact: bool = False) -> Callable[..., Any]:
        """Compiles a function that calls the classifier, if the classifier can be compiled."""
        if self.is_compiled:
            return backend.compile(function, exact=exact)
        return backend.use_full_precision()(function) if exact else function

    def iterate_batches(self, count: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yields each batch's indices, padded to the compiled size, and its size without padding."""
        for start in range(0, count, self.batch_size):
            size = min(self.batch_size, count - start)
            padded_size = size if backend.supports_dynamic_batch_size() else self.batch_size
            yield start + np.minimum(np.arange(padded_size), size - 1), size

    def compute_logits(self, images: np.ndarray, seed: int = 0) -> np.ndarray:
        """Evaluates the model on any number of images, in full float32."""
        batches = [
            np.asarray(self.run_forward(images[indices], random.create_seed(seed, indices[0]), exact=True))[:size]
            for indices, size in self.iterate_batches(len(images))
        ]
        return np.concatenate(batches) if batches else np.zeros((0, self.class_count), np.float32)

    def run_forward(self, images: Tensor, seed: Tensor, exact: bool = False) -> Tensor:
        """Returns the logits of one batch. Unless `exact`, a GPU may use TF32."""
        self.counter.forward += len(images)
        return (self._exact_forward if exact else self._fast_forward)(ops.convert_to_tensor(images), seed)

    def compute_loss_and_gradient(self, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        """Evaluates one batch with the current gradient estimator."""
        return self.estimator(self, loss_function, query, seed)

    def compute_exact_gradient(self, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        if loss_function not in self._gradient_functions:
            self._gradient_functions[loss_function] = self.compile_function(
                functools.partial(self._differentiate, loss_function)
            )
        result = self._gradient_functions[loss_function](Query(*map(ops.convert_to_tensor, query)), seed)
        self.counter.forward += len(query.images)
        self.counter.backward += len(query.images)
        self.counter.nonfinite_masks.append(result.has_nonfinite_gradient)
        return result

    def _differentiate(self, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        try:
            return differentiate_loss(lambda images: self.call_seeded(images, seed), loss_function, query)
        except backend.NO_GRADIENT_ERRORS:
            logits = self.call_seeded(query.images, seed)
            return differentiate_loss(lambda _: logits, loss_function, query)

    def with_estimator(self, estimator: GradientEstimator) -> Self:
        """Returns a view of the same model and counter whose gradients come from `estimator`."""
        view = copy.copy(self)
        view.estimator = estimator
        return view

    def with_function(self, logits_function: Classifier) -> Self:
        """Returns a view of the same model and counter whose logits come from `logits_function`."""
        view = copy.copy(self)
        view._set_function(logits_function, self.is_compiled)
        return view

    def wrap_surrogate(self, surrogate: "Classifier | Oracle", images: np.ndarray) -> "Oracle":
        """Returns an oracle for `surrogate` whose queries are added to this counter."""
        view = copy.copy(surrogate if isinstance(surrogate, Oracle) else Oracle(surrogate, images, self.batch_size))
        view.counter, view.batch_size = self.counter, self.batch_size
        return view


def _outputs_differ(first: np.ndarray, second: np.ndarray) -> bool:
    return not np.allclose(first, second, rtol=0, atol=1e-5 * np.abs(np.nan_to_num(first)).max(), equal_nan=True)
