"""200 test images and PGD-trained models, with APGD at 100 steps, Square at 5,000 queries and Carlini-Wagner at 5
searches of 200 steps. Our times include compiling; the peers call the same model eagerly, and ART's Carlini-Wagner
gets its gradients in one pass in place of ten. A lower accuracy, or a smaller median L2 distance, is the better
attack; `inf` means that it failed on half the images or more. The ratio is to the faster peer."""

from collections.abc import Callable, Iterator

import foolbox
import numpy as np
import tensorflow as tf
from art.attacks import evasion

import attacks
from benchmarks import inputs
from benchmarks.peers import AttackTarget
from benchmarks.timing import time_call


def measure_rows() -> Iterator[list[str]]:
    yield ["Model", "Attack", "Ours", "Peers", "Ratio"]
    for title, run in (("`cifar_cnn`", "cifar10-cifar_cnn-none-pgd"), ("`mnist_cnn`, bilateral", "mnist-bfnet")):
        yield from ([title, *row] for row in _compare_attacks(AttackTarget(inputs.get_run_path(run))))


def _compare_attacks(target: AttackTarget) -> Iterator[list[str]]:
    images, labels, correct = target.images, target.labels, target.correct
    threat, size = attacks.Linf(target.eps), len(images)

    def ours(attack: attacks.Attack) -> Callable[[], np.ndarray]:
        return lambda: attack(target.model, images, labels).images

    def art(attack: object) -> Callable[[], np.ndarray]:
        return lambda: target.run_art(attack, correct)

    def by_foolbox(attack: foolbox.Attack) -> Callable[[], np.ndarray]:
        def run() -> np.ndarray:
            model, attacked = foolbox.TensorFlowModel(target.model, (0, 1)), images.copy()
            attacked[correct] = attack(
                model, tf.constant(images[correct]), tf.constant(labels[correct], tf.int64), epsilons=None
            )[0]
            return attacked

        return run

    comparisons = {
        "apgd": {"ours": ours(attacks.APGD(threat)), "ART": art(target.create_art_apgd("cross_entropy"))},
        "square": {"ours": ours(attacks.Square(threat)), "ART": art(target.create_art_square())},
        "deepfool": {
            "ours": ours(attacks.DeepFool()),
            "Foolbox": by_foolbox(foolbox.attacks.L2DeepFoolAttack()),
            "ART": art(evasion.DeepFool(target.art, 50, 0.02, batch_size=size, verbose=False)),
        },
        "cw": {
            "ours": ours(attacks.CarliniWagnerL2(searches=5, steps=200)),
            "Foolbox": by_foolbox(foolbox.attacks.L2CarliniWagnerAttack(5, 200, initial_const=0.1)),
            "ART": art(
                evasion.CarliniL2Method(
                    target.art, binary_search_steps=5, max_iter=200, initial_const=0.1, batch_size=size, verbose=False
                )
            ),
        },
    }
    for name, runners in comparisons.items():
        cells, times = [], []
        for who, runner in runners.items():
            seconds, attacked = time_call(runner)
            is_robust = target.is_correct(attacked) & correct
            distances = np.where(is_robust, np.inf, attacks.L2(0).compute_distance(images, attacked))[correct]
            quality = f"L2 {np.median(distances):.3f}" if name in ("deepfool", "cw") else f"{is_robust.mean():.1%}"
            cells.append(f"{who.removeprefix('ours')} {quality}, {seconds:.1f} s".strip())
            times.append(seconds)
        yield [name, cells[0], "; ".join(cells[1:]), f"{min(times[1:]) / times[0]:.1f}x"]
