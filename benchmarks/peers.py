"""ART's and Foolbox's attacks on one of our runs, each at its best settings for speed."""

import logging
from typing import Any

import numpy as np
import tensorflow as tf
from art.attacks import evasion
from art.estimators.classification import TensorFlowV2Classifier

import defenselab
from defenselab.config import DataConfig
from defenselab.data import sources
from defenselab.models.loading import resolve_model

logging.getLogger("art").setLevel(logging.ERROR)


class _Classifier(TensorFlowV2Classifier):
    def class_gradient(self, x: np.ndarray, label: Any = None, **options: Any) -> np.ndarray:
        """For a label per image, ART makes a pass for each class. One pass gives it the same gradients."""
        if not isinstance(label, np.ndarray):
            return super().class_gradient(x, label, **options)
        images = tf.constant(x, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(images)
            chosen = tf.gather(self.model(images), label, batch_dims=1)
        return tape.gradient(chosen, images).numpy()[:, None]


class AttackTarget:
    """A run's model and a seeded sample of its test images. The peers call it eagerly, on the same kernels."""

    def __init__(self, run: str, count: int = 200) -> None:
        config = resolve_model(run).config
        assert config and config.eps
        data = sources.load_test(DataConfig(dataset=config.dataset, data_dir=config.data_dir)).sample(count, 0)
        self.model, self.eps = defenselab.load_model(run), config.eps
        self.images, self.labels = data.read() / np.float32(255), data.labels
        self.correct = self.is_correct(self.images)
        loss = tf.keras.losses.CategoricalCrossentropy(from_logits=True)
        self.art = _Classifier(self.model, 10, data.shape, loss, clip_values=(0, 1))
        np.random.seed(0)

    def is_correct(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self.model(images)).argmax(axis=1) == self.labels

    def create_art_apgd(self, loss: str) -> Any:
        return evasion.AutoProjectedGradientDescent(
            self.art, np.inf, self.eps, 2 * self.eps, 100, False, 1, len(self.images), loss, verbose=False
        )

    def create_art_square(self) -> Any:
        return evasion.SquareAttack(self.art, max_iter=5000, eps=self.eps, batch_size=len(self.images), verbose=False)

    def run_art(self, attack: Any, among: np.ndarray) -> np.ndarray:
        """Attacks the images in the mask `among`, and leaves the others clean."""
        attacked = self.images.copy()
        if among.any():
            attacked[among] = attack.generate(self.images[among], np.eye(10, dtype=np.float32)[self.labels[among]])
        return attacked
