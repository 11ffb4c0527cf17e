"""Threat models. Each owns its geometry, so that no attack branches on the norm."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from keras import ops

from prefilter import backend, random
from prefilter.backend import Tensor
from prefilter.errors import InputError

PIXEL_AXES = (1, 2, 3)
TINY = 1e-30


def expand_to_images(values: Tensor) -> Tensor:
    """Reshapes one value per image so that it broadcasts over the pixels."""
    return ops.reshape(values, (-1, 1, 1, 1))


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Scales each image's largest entry to 1, so that its square cannot underflow or overflow."""
    return gradient / ops.maximum(ops.max(ops.abs(gradient), PIXEL_AXES, keepdims=True), TINY)


@dataclasses.dataclass(frozen=True)
class Threat(abc.ABC):
    """A ball of size `eps` around each image, intersected with [0, 1].

    A perturbation is a position in the ball: a difference of pixels, or the logarithm of their ratio.
    """

    eps: Any
    # Whether the strongest perturbations change only a few pixels.
    is_sparse: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if backend.is_tensor(self.eps) and len(self.eps.shape) == 0:
            return
        try:
            object.__setattr__(self, "eps", float(self.eps))
        except (TypeError, ValueError):
            raise InputError(f"Expected `eps` to be one number. Received {self.eps!r}.") from None
        self._check_eps()

    def _check_eps(self) -> None:
        if not 0 <= self.eps < math.inf:
            raise InputError(f"Expected a finite `eps` of at least 0. Received {self.eps}.")

    @abc.abstractmethod
    def compute_norm(self, perturbation: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        """Returns the perturbation of norm 1 that maximizes the inner product with `gradient`."""

    def _project_perturbation(self, perturbation: Tensor) -> Tensor:
        """Projects onto the ball alone. A threat for which clipping afterwards is not enough overrides `project`."""
        raise NotImplementedError

    @abc.abstractmethod
    def sample_unit_ball(self, images: Tensor, seed: Tensor) -> Tensor:
        """Returns one perturbation per image, uniform in the ball of radius 1."""

    def to_norm(self, size: Any) -> Any:
        """Converts a budget or step size from the units of `eps` to the norm of a perturbation."""
        return size

    def from_norm(self, norm: Any) -> Any:
        return norm

    @property
    def radius(self) -> Any:
        return self.to_norm(self.eps)

    def scale_budget(self, factor: Any) -> Self:
        return dataclasses.replace(self, eps=self.from_norm(self.radius * factor))

    def compute_perturbation(self, images: Tensor, adversarial_images: Tensor) -> Tensor:
        return adversarial_images - images

    def apply_perturbation(self, images: Tensor, perturbation: Tensor) -> Tensor:
        return images + perturbation

    def sample_start(self, images: Tensor, seed: Tensor) -> Tensor:
        return ops.clip(self.apply_perturbation(images, self.radius * self.sample_unit_ball(images, seed)), 0.0, 1.0)

    def take_step(self, images: Tensor, gradient: Tensor, step_norm: Any) -> Tensor:
        """Takes one step of steepest ascent, without projecting."""
        return self.apply_perturbation(images, step_norm * self.compute_steepest_direction(gradient))

    def project(self, images: Tensor, adversarial_images: Tensor) -> Tensor:
        perturbation = self._project_perturbation(self.compute_perturbation(images, adversarial_images))
        return ops.clip(self.apply_perturbation(images, perturbation), 0.0, 1.0)

    def maximize_linear(self, images: Tensor, gradient: Tensor) -> Tensor:
        """Returns the input in the ball and in [0, 1] that maximizes the inner product with `gradient`."""
        return self.project(images, self.take_step(images, gradient, self.radius))

    def get_pixel_budget(self, image_shape: Sequence[int]) -> float:
        """Returns the change of each pixel in a perturbation that spreads the budget evenly."""
        return float(self.radius / self.compute_norm(np.ones((1, *image_shape), np.float32))[0])

    def compute_distance(self, images: np.ndarray, adversarial_images: np.ndarray) -> np.ndarray:
        """Returns distances in the units of `eps`."""
        return np.asarray(self.from_norm(self.compute_norm(self.compute_perturbation(images, adversarial_images))))

    def contains(self, images: np.ndarray, adversarial_images: np.ndarray) -> np.ndarray:
        """Whether each adversarial image is in its ball, up to float32 rounding of each pixel."""
        rounding = float(self.compute_norm(np.full_like(images[:1], 2e-7))[0])
        return self.compute_distance(images, adversarial_images) <= self.eps * (1 + 1e-5) + rounding


class _LinfBall(Threat):
    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return ops.max(ops.abs(perturbation), PIXEL_AXES)

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        return ops.sign(gradient)

    def _project_perturbation(self, perturbation: Tensor) -> Tensor:
        return ops.clip(perturbation, -self.radius, self.radius)

    def sample_unit_ball(self, images: Tensor, seed: Tensor) -> Tensor:
        return 2 * random.sample_uniform(ops.shape(images), seed) - 1


class _L2Ball(Threat):
    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(ops.square(perturbation), PIXEL_AXES))

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        gradient = normalize_gradient(gradient)
        return gradient / expand_to_images(ops.maximum(self.compute_norm(gradient), TINY))

    def _project_perturbation(self, perturbation: Tensor) -> Tensor:
        scale = self.radius / ops.maximum(self.compute_norm(perturbation), TINY)
        return perturbation * expand_to_images(ops.minimum(scale, 1.0))

    def sample_unit_ball(self, images: Tensor, seed: Tensor) -> Tensor:
        direction = self.compute_steepest_direction(random.sample_normal(ops.shape(images), seed))
        return direction * sample_radii(images, seed)


def sample_radii(images: Tensor, seed: Tensor) -> Tensor:
    """Returns the norms of uniform samples from a unit ball."""
    volume = random.sample_uniform(ops.shape(images)[:1], random.fold_seed(seed, 0))
    return expand_to_images(volume ** (1 / math.prod(images.shape[1:])))


class _Multiplicative(Threat):
    """MultAV (Lo and Patel, arXiv 2009.08058): pixels are multiplied, so black stays black."""

    def compute_perturbation(self, images: Tensor, adversarial_images: Tensor) -> Tensor:
        return ops.log(ops.maximum(adversarial_images, TINY) / ops.maximum(images, TINY))

    def apply_perturbation(self, images: Tensor, perturbation: Tensor) -> Tensor:
        return images * ops.exp(ops.minimum(perturbation, 80.0))

    def take_step(self, images: Tensor, gradient: Tensor, step_norm: Any) -> Tensor:
        return super().take_step(images, gradient * images, step_norm)


class Linf(_LinfBall):
    """No pixel changes by more than `eps`, on the [0, 1] scale."""

    def _check_eps(self) -> None:
        super()._check_eps()
        if self.eps > 1:
            raise InputError(
                f"Expected an L∞ `eps` of at most 1, since pixels lie in [0, 1]. Received {self.eps:g}: "
                f"did you mean {self.eps:g}/255?"
            )


class L2(_L2Ball):
    """The perturbation has a Euclidean norm of at most `eps`, on the [0, 1] scale."""

    def maximize_linear(self, images: Tensor, gradient: Tensor) -> Tensor:
        return _maximize_linear_l2((images, gradient), ops.convert_to_tensor(self.radius, "float32"))


@backend.compile
def _maximize_linear_l2(batch: tuple[Tensor, Tensor], radius: Tensor) -> Tensor:
    """Scales the step up until the budget that clipped pixels leave unused is spent on the others."""
    images, direction = batch[0], normalize_gradient(batch[1])
    limit = ops.where(direction > 0, 1 - images, images)

    def grow_step(_: Any, scale: Tensor) -> Tensor:
        is_clipped = scale * ops.abs(direction) >= limit
        clipped_norm = ops.sum(ops.where(is_clipped, limit**2, 0.0), PIXEL_AXES, keepdims=True)
        free_norm = ops.sum(ops.where(is_clipped, 0.0, direction**2), PIXEL_AXES, keepdims=True)
        return ops.maximum(ops.sqrt(ops.maximum(radius**2 - clipped_norm, 0.0) / (free_norm + 1e-20)), scale)

    scale = backend.repeat(8, grow_step, ops.zeros_like(images[:, :1, :1, :1]))
    return L2(radius).project(images, ops.clip(images + scale * direction, 0.0, 1.0))


class RatioLinf(_Multiplicative, _LinfBall):
    """Each pixel is multiplied by a factor in [1 / `eps`, `eps`]. Step sizes are factors too."""

    def _check_eps(self) -> None:
        if not 1 <= self.eps < math.inf:
            raise InputError(f"Expected a ratio `eps` of at least 1, such as 1.08. Received {self.eps}.")

    def to_norm(self, size: Any) -> Any:
        return ops.log(size) if backend.is_tensor(size) else math.log(size)

    def from_norm(self, norm: Any) -> Any:
        return ops.exp(norm) if backend.is_tensor(norm) else math.exp(norm)


class RatioL2(_Multiplicative, _L2Ball):
    """log(adversarial / original) has a Euclidean norm of at most `eps`."""
