"""The values of `adv`: what a training step attacks with, and the loss that it minimizes."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras import ops

import attacks
from attacks.losses import Loss
from attacks.oracle import Query, differentiate_loss
from attacks.outputs import Classifier
from attacks.projected_gradient import run_gradient_ascent
from defenselab import protocols
from defenselab.config import ResolvedTrainConfig, TrainConfig, infer_dataset_family
from defenselab.defenses.preprocessor import add_noise
from defenselab.options import with_defaults
from defenselab.registries import register_objective
from prefilter import backend, random
from prefilter.backend import Tensor
from prefilter.errors import InputError


class TrainingObjective:
    """The base class of a training objective. `perturb` and `compute_loss` run inside the compiled step.

    Attributes:
        norm: The norm of the threat, for training, validation and evaluation.
        config: The run's options.
        has_filter: Whether the model starts with a filter.
    """

    norm, has_filter = "linf", False

    def __init__(self, config: ResolvedTrainConfig) -> None:
        self.config = config

    @property
    def threat(self) -> attacks.Threat:
        return protocols.THREATS[self.norm](self.config.eps)

    @classmethod
    def resolve_defaults(
        cls, config: TrainConfig, image_shape: Sequence[int], defaults: Mapping[str, Any]
    ) -> TrainConfig:
        """Fills in the attack's options in `config`, from `image_shape` and the architecture's `defaults`."""
        threat, is_mnist = (
            protocols.create_threat(cls.norm, config.eps, image_shape),
            infer_dataset_family(image_shape) == "mnist",
        )
        steps = config.attack_steps or (10 if is_mnist else defaults["attack_steps"])
        # At five steps this is the halftoning paper's 3/255 of 8/255.
        linf_step_size = threat.eps * min(max(1.875 / steps, 0.25), 1.25)
        step_size = linf_step_size if cls.norm == "linf" else protocols.create_halftoning_pgd(threat).step_size
        return with_defaults(
            config, eps=threat.eps, ramp=0.4 if is_mnist else 0.1, attack_steps=steps, step_size=step_size
        )

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        """Attacks `classifier` on `images` and `labels`, with the random `seed` and the budget times `scale`."""
        return self._create_pgd().perturb(classifier, images, labels, seed, scale)

    def compute_loss(
        self, classifier: Classifier, images: Tensor, perturbed: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each example's loss, and the logits of `perturbed`. `classifier` is in training mode."""
        logits = classifier(perturbed)
        return ops.sparse_categorical_crossentropy(labels, logits, from_logits=True), logits

    def _create_pgd(self, loss: str = "ce") -> attacks.PGD:
        return attacks.PGD(self.threat, self.config.attack_steps, self.config.step_size, loss)


@register_objective("none")
class CleanObjective(TrainingObjective):
    @classmethod
    def resolve_defaults(
        cls, config: TrainConfig, image_shape: Sequence[int], defaults: Mapping[str, Any]
    ) -> TrainConfig:
        if (config.eps, config.attack_steps, config.step_size) != (None, None, None):
            raise InputError(f"`adv={config.adv}` runs no attack, so it takes no `eps`, `attack_steps` or `step_size`.")
        return config

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        return images


@register_objective("gaussian")
class GaussianObjective(CleanObjective):
    """Trains on noisy images, for Gaussian smoothing (Cohen et al. 2019)."""

    norm = "l2"

    @classmethod
    def resolve_defaults(
        cls, config: TrainConfig, image_shape: Sequence[int], defaults: Mapping[str, Any]
    ) -> TrainConfig:
        return with_defaults(super().resolve_defaults(config, image_shape, defaults), sigma=0.25)

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        noise = scale * self.config.sigma * random.sample_normal(ops.shape(images), seed)
        return add_noise(images, noise, self.has_filter)


@register_objective("fgsm")
class FGSMObjective(TrainingObjective):
    @classmethod
    def resolve_defaults(
        cls, config: TrainConfig, image_shape: Sequence[int], defaults: Mapping[str, Any]
    ) -> TrainConfig:
        if (config.attack_steps, config.step_size) != (None, None):
            raise InputError(f"`adv={config.adv}` takes one step of the whole budget, so it has no steps to set.")
        resolved = super().resolve_defaults(config, image_shape, defaults)
        return with_defaults(config, eps=resolved.eps, ramp=resolved.ramp)

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        return attacks.FGSM(self.threat).perturb(classifier, images, labels, seed, scale)


@register_objective("fast")
class NoisyFGSMObjective(FGSMObjective):
    """N-FGSM (de Jorge et al. 2022): noise of twice the budget, one step, and no projection."""

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        noisy = self.threat.scale_budget(2 * scale).sample_start(images, seed)
        gradient = differentiate_loss(classifier, Loss(), Query(noisy, labels, labels)).gradient
        return ops.clip(self.threat.take_step(noisy, gradient, self.threat.radius * scale), 0.0, 1.0)


@register_objective("pgd_cw")
class CarliniWagnerObjective(TrainingObjective):
    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        return self._create_pgd("cw").perturb(classifier, images, labels, seed, scale)


_PGD_NORMS = {"pgd": "linf", "pgd_l2": "l2", "pgd_l1": "l1", "mult_linf": "ratio_linf", "mult_l2": "ratio_l2"}
for _name, _norm in _PGD_NORMS.items():
    register_objective(_name)(type("PGDObjective", (TrainingObjective,), {"norm": _norm}))


@register_objective("trades")
class TRADESObjective(TrainingObjective):
    """TRADES (Zhang et al. 2019) attacks, and penalizes, the divergence from the clean prediction."""

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any) -> Tensor:
        clean_logits, threat, config = classifier(images), self.threat.scale_budget(scale), self._create_pgd().config

        def compute_gradient(iterate: Tensor, _: Any) -> Tensor:
            return backend.value_and_grad(lambda x: (_compute_kl_divergence(clean_logits, classifier(x)), ()), iterate)[
                1
            ]

        config = config._replace(step_norm=config.step_norm * scale)
        return run_gradient_ascent(compute_gradient, threat, images, threat.sample_start(images, seed), config)

    def compute_loss(
        self, classifier: Classifier, images: Tensor, perturbed: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, clean_logits = ops.split(classifier(ops.concatenate([perturbed, images])), 2)
        loss = ops.sparse_categorical_crossentropy(labels, clean_logits, from_logits=True)
        return loss + self.config.trades_beta * _compute_kl_divergence(clean_logits, logits), logits


def _compute_kl_divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    clean = ops.log_softmax(clean_logits)
    return ops.sum(ops.exp(clean) * (clean - ops.log_softmax(logits)), axis=1)
