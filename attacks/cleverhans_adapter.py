"""Runs CleverHans 4's FGSM, PGD and MIM, with workarounds for its bugs.

- Its cross-entropy saturates, its L2 step shrinks with a small gradient, and it passes NaN on. So
  its `model_fn` is shaped to yield our loss's gradient, cleaned and rescaled.
- Its PGD draws the start from TensorFlow's global state and unrolls in a graph. So the start comes
  from the caller, and its loop's body (`fast_gradient_method`, `clip_eta`) runs in our loop.
- It keeps a trace per `model_fn`, which goes stale. So its functions run untraced.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attacks.threats import L2, PIXEL_AXES, Linf, Threat, normalize_gradient
from prefilter import backend
from prefilter.backend import Tensor

if TYPE_CHECKING:
    from attacks.projected_gradient import PGDConfig

_NORMS: dict[type, float] = {Linf: math.inf, L2: 2}


def can_run(threat: Threat, step_norm: float) -> bool:
    return backend.IS_TENSORFLOW and type(threat) in _NORMS and step_norm <= threat.radius


def run_gradient_ascent(
    compute_gradient: Callable[[Tensor, Any], Tensor],
    threat: Threat,
    images: Tensor,
    start: Tensor,
    config: "PGDConfig",
) -> Tensor:
    """The same contract as `attacks.projected_gradient.run_gradient_ascent`."""
    import tensorflow as tf
    from cleverhans.tf2.attacks.momentum_iterative_method import momentum_iterative_method

    norm, steps, step_norm, decay = _NORMS[type(threat)], config.steps, config.step_norm, config.decay
    if decay is None:
        take_step = functools.partial(_take_step, norm) if backend.is_traced() else _compile_step(norm)
        sizes = tf.cast(step_norm, tf.float32), tf.cast(threat.eps, tf.float32)
        return backend.repeat(steps, lambda index, x: take_step((images, x, compute_gradient(x, index)), *sizes), start)
    indices = iter(range(steps))
    with backend.inline_functions():
        return momentum_iterative_method(
            lambda x: _build_linear_logits(x, compute_gradient(tf.stop_gradient(x), next(indices))),
            images,
            eps=threat.eps,
            eps_iter=step_norm,
            nb_iter=steps,
            norm=norm,
            clip_min=0.0,
            clip_max=1.0,
            y=tf.zeros(tf.shape(images)[:1], tf.int32),
            decay_factor=decay,
            sanity_checks=False,
        )


def _build_linear_logits(iterate: Tensor, gradient: Tensor) -> Tensor:
    """Both are zero, so the first class's cross-entropy does not saturate, and has the direction of `gradient`."""
    import tensorflow as tf

    linear_term = tf.reduce_sum(
        (iterate - tf.stop_gradient(iterate)) * tf.stop_gradient(normalize_gradient(gradient)), PIXEL_AXES
    )
    return tf.stack([tf.zeros_like(linear_term), linear_term], axis=1)


def _take_step(norm: float, batch: tuple[Tensor, Tensor, Tensor], step_norm: Tensor, eps: Tensor) -> Tensor:
    """One step of its PGD."""
    import tensorflow as tf
    from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method
    from cleverhans.tf2.utils import clip_eta

    images, iterate, gradient = batch
    first_class = tf.zeros(tf.shape(images)[:1], tf.int32)
    with backend.inline_functions():
        stepped = fast_gradient_method(
            lambda x: _build_linear_logits(x, gradient), iterate, step_norm, norm, None, 0.0, 1.0, first_class
        )
    return tf.clip_by_value(images + clip_eta(stepped - images, norm, eps), 0.0, 1.0)


@functools.cache
def _compile_step(norm: float) -> Callable[..., Tensor]:
    return backend.compile(functools.partial(_take_step, norm))
