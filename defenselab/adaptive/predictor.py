"""Trains the parameter predictor: Nesterov SGD on a sigmoid output for each grid entry."""

import keras
import numpy as np
from scipy import special

from defenselab.config import ResolvedTrainConfig
from prefilter.errors import InputError


class PredictorTrainer:
    """Fits one predictor repeatedly, each time from its initial weights, without compiling again."""

    def __init__(self, predictor: keras.Model, config: ResolvedTrainConfig) -> None:
        self.predictor, self.config = predictor, config
        optimizer = keras.optimizers.SGD(config.learning_rate, momentum=0.9, nesterov=True, clipnorm=1.0)
        optimizer.build(predictor.trainable_variables)
        # A wrapper is compiled, so that the predictor is saved without an optimizer.
        self._model = keras.Sequential([predictor])
        self._model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
        self._initial_values = [(variable, variable.numpy()) for variable in (*predictor.weights, *optimizer.variables)]

    def fit(self, features: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
        """Both arrays begin (source image, version). Returns the predictor's weights."""
        features, targets = (array.reshape(-1, *array.shape[2:]) for array in (features, targets.astype(np.float32)))
        for variable, value in self._initial_values:
            variable.assign(value)
        # It starts as the one grid entry that is most often a target.
        self.predictor.layers[-1].bias.assign(special.logit((targets.sum(axis=0) + 1) / (len(targets) + 2)))
        rng, size = np.random.default_rng(self.config.seed), min(self.config.batch_size, len(targets))
        for _ in range(self.config.epochs):
            for indices in rng.permutation(len(targets))[: len(targets) // size * size].reshape(-1, size):
                if not np.isfinite(self._model.train_on_batch(features[indices].astype(np.float32), targets[indices])):
                    raise InputError("The loss became NaN or infinite. Try a lower `learning_rate` in a new `run_dir`.")
        return self.predictor.get_weights()

    def predict_scores(self, features: np.ndarray) -> np.ndarray:
        return np.stack([self._model.predict_on_batch(versions.astype(np.float32)) for versions in features])
