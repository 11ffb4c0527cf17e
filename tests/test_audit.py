"""The audit against gradient-masking wrappers of a model whose exact robustness is known."""

import dataclasses

import keras
import numpy as np
import pytest
from commands import format_flags
from keras import layers, ops
from reference_models import LinearProblem, build_small_cnn, create_random_images, predict_classes
from scipy import special

import attacks
import defenselab
import halftone
from defenselab.cli.main import main
from defenselab.evaluation import gradient_checks, suite
from defenselab.report.statistics import compute_wilson_interval

PROBLEM = LinearProblem(5, count=100, shape=(6, 6, 3))
THREAT = attacks.Linf(PROBLEM.find_median_budget(np.inf))


def wrap_model(*front, after=()):
    steps = [step if isinstance(step, keras.Layer) else layers.Lambda(step) for step in (*front, PROBLEM.model, *after)]
    return keras.Sequential([keras.Input((6, 6, 3)), *steps])


def round_to_8_bits(x):
    return ops.round(255 * x) / 255


@ops.custom_gradient
def reverse_gradient(x):
    return x * 1.0, lambda upstream: -upstream


def build_uint8_model():
    images = keras.Input((6, 6, 3))
    return keras.Model(images, PROBLEM.model(ops.cast(ops.cast(images * 255 + 0.5, "uint8"), "float32") / 255))


def build_stopped_model():
    flatten, dense = PROBLEM.model.layers
    return keras.Sequential([keras.Input((6, 6, 3)), flatten, layers.Lambda(ops.stop_gradient), dense])


class NoiseLayer(keras.Layer):
    def __init__(self, stddev=0.02):
        super().__init__()
        self.noise = layers.GaussianNoise(stddev, seed=0)

    def call(self, images):
        return self.noise(images, training=True)


def run_audit(model, effort="quick"):
    return defenselab.audit(model, PROBLEM.images, PROBLEM.labels, THREAT, effort)


def test_an_unmasked_model_gets_its_exact_accuracy_and_no_warning():
    report = run_audit(PROBLEM.model, "standard")
    assert (report.clean_accuracy, report.robust_accuracy, report.warnings) == (1.0, 0.5, [])
    is_robust = [cause is None for cause in report.images["broken_by"]]
    np.testing.assert_array_equal(is_robust, PROBLEM.compute_distances(np.inf) > THREAT.eps)
    assert report.paper["accuracy"] >= report.robust_accuracy
    assert report.interval[0] < 0.5 < report.interval[1]


@pytest.mark.parametrize(
    "build_model, note",
    [
        (lambda: lambda x: 100 * PROBLEM.model(x), "median gap"),
        (lambda: wrap_model(after=[layers.Softmax()]), "softmax"),
        (lambda: lambda x: ops.softmax(PROBLEM.model(x)), "softmax"),
        (lambda: wrap_model(after=[layers.Rescaling(1000.0), layers.Activation("softmax")]), "softmax"),
    ],
    ids=["times 100", "softmax layer", "softmax function", "saturated softmax"],
)
def test_rescaled_outputs_change_nothing(build_model, note):
    report = run_audit(build_model())
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.0101)
    assert any(note in line for line in report.notes)


MASKING_WRAPPERS = {
    "rounding layer": lambda: wrap_model(round_to_8_bits),
    "rounding function": lambda: lambda x, model=PROBLEM.model: model(round_to_8_bits(x)),
    "stopped gradient layer": lambda: wrap_model(ops.stop_gradient),
    "stopped gradient function": lambda: lambda x, model=PROBLEM.model: model(ops.stop_gradient(x)),
    "NaN gradients": lambda: wrap_model(lambda x: x + ops.sqrt(x - x)),
    "reversed gradient": lambda: wrap_model(lambda x: reverse_gradient(x)),
    "fine ripple": lambda: wrap_model(lambda x: x + 1e-4 * ops.sin(1e5 * x)),
    "uint8 round trip": build_uint8_model,
    "stopped inside the network": build_stopped_model,
    "one-hot answers": lambda: wrap_model(after=[lambda z: ops.one_hot(ops.argmax(z, axis=1), 5)]),
}


# For these, the logits are recovered from the trace, so plain gradient attacks succeed.
OUTPUT_MASKING = {"one-hot answers"}


def count_successes(report, kind):
    return sum(row.newly_broken for row in report.attacks if row.kind == kind)


@pytest.mark.both_backends
@pytest.mark.parametrize("name", MASKING_WRAPPERS)
def test_gradient_masking_is_defeated_without_black_box_attacks(name):
    report = run_audit(MASKING_WRAPPERS[name]())
    assert report.masking and report.robust_accuracy <= 0.52 and not report.inconclusive
    assert count_successes(report, "gradient" if name in OUTPUT_MASKING else "adaptive") >= 5
    assert count_successes(report, "search") <= 1
    assert ("masking.nan_gradient" in report.warning_codes) == (name == "NaN gradients")


def test_a_false_gradient_that_passes_every_check_is_found_by_the_budget_rule(monkeypatch):
    monkeypatch.setattr(gradient_checks.GradientDiagnostics, "has_gradient_masking", False)
    is_far = PROBLEM.compute_distances(np.inf) > 0.6 * THREAT.eps
    report = defenselab.audit(
        wrap_model(lambda x: reverse_gradient(x)), PROBLEM.images[is_far], PROBLEM.labels[is_far], THREAT, "quick"
    )
    assert report.robust_accuracy == 50 / is_far.sum() < 0.9 and "masking.black_box_stronger" in report.warning_codes


@pytest.mark.parametrize("class_count", [12, 1000])
def test_the_nearest_class_is_targeted_whatever_its_logit(class_count):
    rng, images = np.random.default_rng(0), np.full((4, 6, 6, 3), 0.5, np.float32)
    kernel, bias = rng.normal(size=(108, class_count)).astype("f"), np.linspace(0, -20, class_count, dtype="f") - 30
    kernel[:, -1], bias[0], bias[-1] = 30 * rng.choice([-1, 1], 108), 0, -300
    report = defenselab.audit(
        lambda x: ops.matmul(ops.reshape(x - 0.5, (-1, 108)), kernel) + bias,
        images,
        [0] * 4,
        attacks.Linf(0.1),
        "quick",
    )
    assert set(report.images["worst_prediction"]) == {class_count - 1}
    assert sum(row.backward_passes for row in report.attacks if row.name == "Nearest boundaries") <= 4 * 100


def test_augmentation_layers_run_in_inference_mode():
    model = wrap_model(layers.RandomFlip())
    for classifier in (model, lambda x: model(x)):
        report = defenselab.audit(classifier, PROBLEM.images, PROBLEM.labels, THREAT, attacks=["apgd_targeted"])
        assert (report.clean_accuracy, report.robust_accuracy, report.masking) == (1, 0.5, False)


@pytest.mark.parametrize("eps", [1e-4, THREAT.eps])
def test_a_random_model_gets_its_expected_accuracy(eps):
    """With two classes and Gaussian input noise, each image's accuracy is a normal distribution function."""
    problem = LinearProblem(2, count=100, shape=(6, 6, 3))
    model = keras.Sequential([keras.Input((6, 6, 3)), NoiseLayer(0.08), problem.model])
    report = defenselab.audit(model, problem.images, problem.labels, attacks.Linf(eps), "quick")
    distances = problem.compute_distances(2)
    remaining = distances * (1 - eps / problem.compute_distances(np.inf))
    assert report.clean_accuracy == pytest.approx(special.ndtr(distances / 0.08).mean(), abs=0.02)
    assert report.robust_accuracy == pytest.approx(special.ndtr(remaining / 0.08).mean(), abs=0.02)
    assert any("new draws" in note for note in report.notes)


def test_several_budgets_are_each_audited_and_the_curve_passes_through_them():
    threats = [THREAT.scale_budget(factor) for factor in (0.3, 1, 0.7)]
    report = defenselab.audit(PROBLEM.model, PROBLEM.images, PROBLEM.labels, threats, "quick")
    audited = {point.eps: point.accuracy for point in report.curve if point.audited}
    assert audited == {threat.eps: (PROBLEM.compute_distances(np.inf) > threat.eps).mean() for threat in threats}
    accuracies = [point.accuracy for point in report.curve]
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[0] == report.clean_accuracy
    assert audited[THREAT.eps] == report.robust_accuracy and {point.images for point in report.curve} == {100}


def test_a_model_that_no_attack_can_break_is_inconclusive(tmp_path):
    model = keras.Sequential([keras.Input((6, 6, 3)), layers.Flatten(), layers.Dense(2, kernel_initializer="zeros")])
    model.save(tmp_path / "constant.keras")
    np.savez(tmp_path / "data.npz", x=PROBLEM.images[:8], y=np.zeros(8, int))
    options = format_flags(
        model=tmp_path / "constant.keras", dataset=tmp_path / "data.npz", output_dir=tmp_path, effort="quick"
    )
    assert main(["eval", *options, "--min_robust_accuracy=0.5"]) == 1
    report = defenselab.Report.load(tmp_path / "report.json")
    assert report.inconclusive and report.robust_accuracy == 1 and "Inconclusive" in report.to_html()


def test_an_audit_that_ends_before_it_converges_is_inconclusive(monkeypatch):
    monkeypatch.setattr(suite, "INITIAL_STEPS", ())
    monkeypatch.setitem(suite.EFFORTS, "quick", dataclasses.replace(suite.EFFORTS["quick"], max_cycles=1))
    assert "inconclusive.not_converged" in run_audit(wrap_model(ops.stop_gradient)).warning_codes


def test_apgd_finishes_what_square_begins():
    """Class 1 is predicted only near a point inside the box. The slope to it is far from any random start. Square,
    which finds that slope, visits only the box's corners."""
    images, peak = np.full((20, 6, 6, 1), 0.5, np.float32), np.full((6, 6, 1), 0.6, np.float32)
    peak[:2] = 0.55

    def model(x):
        gap = ops.mean(ops.abs(x - peak), axis=(1, 2, 3))
        decoy = -0.1 * ops.mean(ops.square(x - 0.51), axis=(1, 2, 3))
        margin = ops.maximum(0.01 - gap, decoy - 0.02)
        return ops.stack([0 * margin, margin, 0 * margin - 1], axis=1)

    report = defenselab.audit(model, images, np.zeros(20, int), attacks.Linf(0.1))
    assert report.robust_accuracy == 0 and report.images["broken_by"].count("Square, then APGD") >= 5


def test_a_numpy_model_is_broken_by_black_box_attacks():
    def black_box(images):
        return (np.round(np.asarray(images) * 255) / 255).reshape(len(images), -1) @ PROBLEM.weights + PROBLEM.bias

    report = run_audit(black_box)
    assert report.masking and report.robust_accuracy <= 0.52


def test_a_halftone_is_far_less_robust_than_under_the_papers_attack():
    model, images = build_small_cnn(halftone.Halftone()), create_random_images(40)
    report = defenselab.audit(model, images, predict_classes(model, images), attacks.Linf(1 / 255), "quick")
    assert any("shattered" in warning for warning in report.warnings)
    assert report.robust_accuracy < report.paper["accuracy"] - 0.2


def test_a_zero_budget_gives_exactly_the_clean_accuracy():
    model, images = build_small_cnn(extras=[layers.BatchNormalization(), layers.Dropout(0.5)]), create_random_images(20)
    labels, before = predict_classes(model, images), model.get_weights()
    labels[:5] = (labels[:5] + 1) % 5
    report = defenselab.audit(model, images, labels, attacks.Linf(0))
    assert report.clean_accuracy == report.robust_accuracy == 0.75
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_shuffled_classes_get_a_warning():
    report = defenselab.audit(PROBLEM.model, PROBLEM.images, (PROBLEM.labels + 1) % 5, THREAT)
    assert report.robust_accuracy == 0
    assert "class order and preprocessing" in report.warnings[0]


@pytest.mark.parametrize("successes", [0, 7, 50])
def test_the_interval_matches_scipy(successes):
    from scipy.stats import binomtest

    assert compute_wilson_interval(successes, 50) == pytest.approx(
        binomtest(successes, 50).proportion_ci(0.95, "wilson"), abs=1e-6
    )
