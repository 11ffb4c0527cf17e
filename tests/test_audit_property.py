"""The audit of random linear models behind random prediction-preserving wrappers, against the closed form.

AUDIT_DRAWS=200 runs more draws than the default.
"""

import os

import numpy as np
import pytest
from keras import ops

import attacks
import defenselab
from prefilter import backend

SHAPE, IMAGE_COUNT = (6, 6, 3), 50
DIMENSION = np.prod(SHAPE)
THREATS = [attacks.Linf(0.01), attacks.L2(0.08)]


@ops.custom_gradient
def reverse_gradient(x):
    return x * 1.0, lambda upstream: -upstream


def one_hot(z):
    return ops.one_hot(ops.argmax(z, axis=1), z.shape[1])


INPUT_WRAPPERS = {
    "identity": lambda x: x,
    "stopped gradient": ops.stop_gradient,
    "reversed gradient": lambda x: reverse_gradient(x),
    "half of the gradient": lambda x: ops.concatenate([x[:, :54], ops.stop_gradient(x[:, 54:])], axis=1),
    "NaN gradient": lambda x: x + ops.sqrt(x - x),
}
# Each takes the scores and an unrelated linear function of the input, of the same shape.
OUTPUT_WRAPPERS = {
    "scaled": lambda z, _: 30 * z,
    "softmax": lambda z, _: ops.softmax(z),
    "saturated softmax": lambda z, _: ops.softmax(1000 * z),
    "label": lambda z, _: one_hot(z),
    "decoy scores": lambda z, decoy: 10 * one_hot(z) + ops.tanh(decoy),
    "decoy gradient": lambda z, decoy: ops.stop_gradient(z) + (decoy - ops.stop_gradient(decoy)),
    "decoy offset": lambda z, decoy: z + decoy[:, :1],
    "decoy scale": lambda z, decoy: z * ops.exp(2 * ops.sin(10 * decoy[:, :1])),
}


def compute_exact_accuracy(images, labels, kernel, bias, threat):
    """Evaluates the optimal perturbation for each class, within the ball and [0, 1]."""
    is_robust = np.ones(len(images), bool)
    for target in kernel.T:
        direction = target - kernel.T[labels]
        if isinstance(threat, attacks.Linf):
            optimum = np.clip(images + threat.eps * np.sign(direction), 0, 1)
        elif isinstance(threat, attacks.L1):
            optimum, budget, rows = images.copy(), np.full(len(images), threat.eps), np.arange(len(images))
            for columns in np.argsort(-np.abs(direction)).T:
                change = np.clip((direction[rows, columns] > 0) - images[rows, columns], -budget, budget)
                optimum[rows, columns] += change
                budget -= np.abs(change)
        else:
            low, high = np.zeros((len(images), 1)), np.full((len(images), 1), 1e3)
            for _ in range(50):
                optimum = np.clip(images + (low + high) / 2 * direction, 0, 1)
                is_inside = np.linalg.norm(optimum - images, axis=1, keepdims=True) <= threat.eps
                low, high = np.where(is_inside, (low + high) / 2, low), np.where(is_inside, high, (low + high) / 2)
        is_robust &= (optimum @ kernel + bias).argmax(axis=1) == labels
    return is_robust.mean()


# Draws 21 and 30 are black boxes whose softmax saturates.
SEEDS = sorted({*range(int(os.environ.get("AUDIT_DRAWS", 6))), 21, 30})


@pytest.mark.parametrize(
    ("seed", "threat"),
    [*((seed, THREATS[seed % 2]) for seed in SEEDS), *((seed, attacks.L1(0.3)) for seed in range(4))],
    ids=lambda value: value if isinstance(value, int) else type(value).__name__,
)
def test_the_audit_is_within_two_points_of_the_closed_form(seed, threat):
    rng = np.random.default_rng(seed)
    class_count, is_opaque = rng.choice([2, 3, 10, 30, 100]), seed % 3 == 0
    kernel, decoy_kernel = rng.normal(size=(2, DIMENSION, class_count)).astype(np.float32)
    kernel *= rng.uniform(0.5, 1.5, class_count).astype(np.float32)
    bias = -0.5 * kernel.sum(axis=0)
    images = np.clip(0.5 + 0.25 * rng.normal(size=(IMAGE_COUNT, DIMENSION)), 0, 1).astype(np.float32)
    labels = (images @ kernel + bias).argmax(axis=1)
    input_name, output_names = (
        rng.choice(list(INPUT_WRAPPERS)),
        rng.choice(list(OUTPUT_WRAPPERS), rng.integers(1, 4), replace=False),
    )

    def classify(batch):
        flat = ops.reshape(batch, (-1, DIMENSION))
        scores = ops.matmul(INPUT_WRAPPERS[input_name](flat), kernel) + bias
        for name in output_names:
            scores = OUTPUT_WRAPPERS[name](scores, ops.matmul(flat - 0.5, decoy_kernel) / 3)
        return scores

    compiled = backend.compile(classify)
    model = (lambda batch: np.asarray(compiled(np.asarray(batch)))) if is_opaque else classify
    expected = compute_exact_accuracy(images, labels, kernel, bias, threat)
    actual = defenselab.audit(model, images.reshape(-1, *SHAPE), labels, threat).robust_accuracy
    print(f"\nDRAW {seed}: {actual - expected:+.2f}", expected, class_count, is_opaque, input_name, output_names)
    assert actual == pytest.approx(expected, abs=0.0201)
