"""Small classifiers whose exact robustness is known."""

import keras
import numpy as np
from keras import layers, ops

HALF = np.full((1, 2, 2, 1), 0.5, np.float32)


def compute_linear_logits(images):
    """At HALF, with label 0, the nearest adversarial example is 0.2 away in L2 and 0.1 in L∞."""
    first = ops.sum(images, axis=(1, 2, 3)) / 2 - 0.8
    return ops.stack([first, ops.zeros_like(first)], axis=1)


class LinearProblem:
    """A random linear model with images far from the edges of [0, 1], labelled by itself."""

    def __init__(self, classes, count=40, shape=(4, 4, 3), seed=0):
        rng = np.random.default_rng(seed)
        self.weights = rng.normal(size=(np.prod(shape), classes)).astype(np.float32)
        self.bias = -0.5 * self.weights.sum(axis=0)
        self.images = rng.uniform(0.35, 0.65, (count, *shape)).astype(np.float32)
        self.logits = self.images.reshape(count, -1) @ self.weights + self.bias
        self.labels = self.logits.argmax(axis=1)
        self.model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(classes)])
        self.model.set_weights([self.weights, self.bias])

    def compute_distances(self, norm):
        """The exact distance to another class, in L2 (2) or L∞ (np.inf)."""
        gaps = self.logits.max(axis=1, keepdims=True) - self.logits
        slopes = self.weights.T[self.labels][:, None] - self.weights.T[None]
        with np.errstate(invalid="ignore"):
            return np.nanmin(gaps / np.linalg.norm(slopes, 2 if norm == 2 else 1, axis=2), axis=1)

    def find_median_budget(self, norm):
        """A budget that breaks half the images, midway between two of them."""
        return float(np.median(self.compute_distances(norm)))


def build_small_cnn(*front, classes=5, extras=(), activation=None):
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(6, 3, activation="tanh"), *extras, layers.Flatten(), layers.Dense(classes, activation)]
    return keras.Sequential([keras.Input((8, 8, 3)), *front, *body])


def create_random_images(count, shape=(8, 8, 3), seed=0):
    """Random 8-bit images as floats, with black and white pixels among them."""
    levels = np.random.default_rng(seed).integers(-20, 276, (count, *shape)).clip(0, 255)
    return levels.astype(np.float32) / np.float32(255)


def predict_classes(model, images):
    return np.asarray(model(images)).argmax(axis=1)
