"""One call on the unfiltered `cifar_cnn`, beside the faster of Foolbox and CleverHans called directly. Each of our
calls probes the model, classifies the clean images and judges its results again, which they do not. "Reused" passes an
`attacks.Oracle`, which probes and compiles once."""

import functools
from collections.abc import Iterator

import foolbox
import numpy as np
import tensorflow as tf
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

import attacks
from benchmarks import inputs
from benchmarks.peers import AttackTarget
from benchmarks.timing import TIMING_COLUMNS, compare_with_peers


def measure_rows() -> Iterator[list[str]]:
    target = AttackTarget(inputs.get_run_path("cifar10-cifar_cnn-none-pgd"))
    model, eps, wrapped = target.model, target.eps, foolbox.TensorFlowModel(target.model, (0, 1))
    yield ["Attack", "Images", *TIMING_COLUMNS]
    for count in (1, 100):
        images, labels = (array[target.correct][:count] for array in (target.images, target.labels))
        x, y = tf.constant(images), tf.constant(labels, tf.int64)
        for steps, attack in ((1, attacks.FGSM(attacks.Linf(eps))), (20, attacks.PGD(attacks.Linf(eps)))):
            size = attack.config.step_norm
            peers = {
                "Foolbox": functools.partial(
                    foolbox.attacks.PGD(abs_stepsize=size, steps=steps), wrapped, x, y, epsilons=eps
                ),
                "CleverHans": functools.partial(
                    projected_gradient_descent, model, x, eps, size, steps, np.inf, None, 0.0, 1.0, y
                ),
            }
            for suffix, classifier in (("", model), (", reused", attacks.Oracle(model, images))):
                runners = {"ours": functools.partial(attack, classifier, images, labels), **peers}
                yield [("FGSM" if steps == 1 else "PGD-20") + suffix, str(count), *compare_with_peers(runners, 0, 1)]
