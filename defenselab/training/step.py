"""One training step: augmentation, attack and update, compiled together."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from attacks import outputs
from defenselab.config import ResolvedTrainConfig
from defenselab.defenses.preprocessor import find_preprocessor, find_vote
from defenselab.models.networks import build_network
from defenselab.registries import ARCHITECTURES, OBJECTIVES, Architecture
from defenselab.training.augment import crop_and_flip
from defenselab.training.convolutions import pad_small_inputs
from defenselab.training.distribution import DistributionStrategy
from prefilter import backend, random
from prefilter.backend import Tensor
from prefilter.errors import InputError
from prefilter.keras_internals import VariableScope

_WARMUP_FRACTION = 0.3


class Trainer:
    """The model in training precision, with its optimizer. Call it with this process's shard of a batch."""

    def __init__(
        self,
        config: ResolvedTrainConfig,
        image_shape: Sequence[int],
        class_count: int,
        strategy: DistributionStrategy | None = None,
        architecture: Architecture | None = None,
    ) -> None:
        self.config, self.strategy, self.objective = (
            config,
            strategy or DistributionStrategy(),
            OBJECTIVES[config.adv](config),
        )
        self.total_steps, self._image_shape = config.epochs * config.steps_per_epoch, image_shape
        architecture = architecture or ARCHITECTURES[config.model]
        network_shape = image_shape if architecture.has_fixed_shape else config.defense.get_network_shape(image_shape)
        self._build_network = functools.partial(build_network, architecture, network_shape, class_count, config.seed)
        use_bfloat16 = config.precision == "bfloat16" or (config.precision == "auto" and backend.has_bfloat16())
        options = "mixed_bfloat16" if use_bfloat16 else "float32", self.strategy.replica_count > 1
        with self.strategy.scope():
            self.model = self.build_model(*options)
            pad_small_inputs(self.model)
            self.average = self.build_model(*options) if config.weight_average else None
            is_sgd = config.optimizer == "sgd"
            self.optimizer = keras.optimizers.SGD(momentum=0.9, nesterov=True) if is_sgd else keras.optimizers.Adam()
            self.optimizer.build(self.model.trainable_variables)
            # The sums of the loss and the accuracy stay on the device, so that no step waits for the host.
            self.metric_sums = keras.Variable(np.zeros(2, np.float32), trainable=False)
        self.objective.has_filter = find_preprocessor(self.model) is not None
        self._returns_probabilities = self._check_outputs(class_count)
        self._compiled_step = self.strategy.compile(self._run_step)

    def build_model(self, policy: str = "float32", synchronized: bool = False) -> keras.Model:
        return self.config.defense.apply(self._build_network(policy, synchronized), self._image_shape)

    def _check_outputs(self, class_count: int) -> bool:
        images = np.random.default_rng(0).random((2, *self._image_shape), np.float32)
        if vote := find_vote(self.model):  # In training, the model returns its network's output.
            scores = np.asarray(vote.sample_logits(ops.convert_to_tensor(images))[:, 0])
        else:
            scores = np.asarray(outputs.call_for_inference(self.model, ops.convert_to_tensor(images)))
        if scores.shape != (2, class_count):
            raise InputError(f"Expected `model` to return {class_count} logits per image. Received {scores.shape[1:]}.")
        return outputs.are_probabilities(scores)

    @property
    def state(self) -> list[keras.Variable]:
        """Everything that a checkpoint holds, in its stored order."""
        averaged = self.average.weights if self.average else []
        return [*self.model.weights, *self.optimizer.variables, *averaged, self.metric_sums]

    def get_weights(self) -> list[np.ndarray]:
        """Returns the weights to validate and save."""
        return (self.average or self.model).get_weights()

    def __call__(self, images: np.ndarray, labels: np.ndarray, step: int) -> None:
        self._compiled_step((images, labels), random.create_seed(self.config.seed, step))

    def _compute_logits(self, model: keras.Model, training: bool, images: Tensor) -> Tensor:
        scores = ops.cast(model(images, training=training), "float32")
        return outputs.compute_log_probabilities(scores) if self._returns_probabilities else scores

    def _run_step(self, batch: tuple[Tensor, Tensor], seed: Tensor) -> tuple[()]:
        config, images, labels = self.config, backend.to_float_pixels(batch[0]), batch[1]
        progress = (ops.cast(self.optimizer.iterations, "float32") + 0.5) / self.total_steps
        if config.augment:
            images = crop_and_flip(images, random.fold_seed(seed, 1), config.max_shift)
        scale = ops.minimum(progress / config.ramp, 1.0) if config.ramp else 1.0
        perturbed = self.objective.perturb(
            functools.partial(self._compute_logits, self.model, False), images, labels, seed, scale
        )
        compute_gradients = functools.partial(
            self._compute_gradients, (images, perturbed, labels), random.fold_seed(seed, 2)
        )

        variables = self.model.trainable_variables
        weights = perturbed_weights = [ops.stop_gradient(variable.value) for variable in variables]
        if config.awp:
            ascent = self.strategy.average_over_replicas(compute_gradients(weights)[1])
            perturbed_weights = [
                _perturb_weights(w, g, config.awp * scale) for w, g in zip(weights, ascent, strict=True)
            ]
        (metrics, statistics), gradients = compute_gradients(perturbed_weights)
        if config.l2:
            gradients = [g + config.l2 * w if len(w.shape) > 1 else g for w, g in zip(weights, gradients, strict=True)]

        schedule = ops.minimum(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        self.optimizer.learning_rate = config.learning_rate * schedule
        # The optimizer sums the replicas' gradients.
        self.optimizer.apply([gradient / self.strategy.replica_count for gradient in gradients], variables)
        for variable, value in zip(self.model.non_trainable_weights, statistics, strict=True):
            variable.assign(value)
        if self.average:
            self._update_average(self.average, (images, perturbed, labels), random.fold_seed(seed, 2))
        self.metric_sums.assign_add(*self.strategy.average_over_replicas([metrics]))
        return ()

    def _run_training_pass(
        self, model: keras.Model, weights: list[Tensor], batch: tuple[Tensor, ...], seed: Tensor
    ) -> Any:
        """Returns the losses, the logits and the new batch-norm statistics. Dropout is seeded from `seed`."""
        with VariableScope(
            zip(model.trainable_variables, weights, strict=True), functools.partial(random.fold_seed, seed)
        ):
            loss, logits = self.objective.compute_loss(functools.partial(self._compute_logits, model, True), *batch)
            return loss, logits, [ops.stop_gradient(variable.value) for variable in model.non_trainable_weights]

    def _compute_gradients(self, batch: tuple[Tensor, ...], seed: Tensor, weights: list[Tensor]) -> tuple[Any, Any]:
        """Returns ((loss and accuracy, new batch-norm statistics), gradients) at `weights`."""

        def compute_loss(weights: list[Tensor]) -> tuple[Tensor, Any]:
            loss, logits, statistics = self._run_training_pass(self.model, weights, batch, seed)
            is_correct = ops.cast(ops.equal(ops.cast(ops.argmax(logits, axis=1), "int32"), batch[2]), "float32")
            return ops.mean(loss), (ops.stack([ops.mean(loss), ops.mean(is_correct)]), statistics)

        return backend.value_and_grad(compute_loss, weights)

    def _update_average(self, average: keras.Model, batch: tuple[Tensor, ...], seed: Tensor) -> None:
        """The averaged weights get their own batch-norm statistics, from a forward pass on each batch."""
        step = ops.cast(self.optimizer.iterations, "float32")
        decay = ops.minimum(self.config.weight_average, step / (step + 9))
        pairs = zip(average.trainable_variables, self.model.trainable_variables, strict=True)
        weights = [decay * mean + (1 - decay) * weight for mean, weight in pairs]
        statistics = self._run_training_pass(average, weights, batch, seed)[2]
        for variable, value in zip(
            average.trainable_variables + average.non_trainable_weights, weights + statistics, strict=True
        ):
            variable.assign(value)


def _perturb_weights(weight: Tensor, gradient: Tensor, relative_size: Tensor) -> Tensor:
    """Adversarial weight perturbation (Wu et al. 2020): along the gradient, by a fraction of each kernel's norm."""
    if len(weight.shape) < 2:
        return weight
    return weight + relative_size * gradient * ops.sqrt(ops.sum(weight**2) / (ops.sum(gradient**2) + 1e-30))
