"""What holds for every attack, and the inputs that break other libraries."""

import dataclasses

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from reference_models import (
    HALF,
    LinearProblem,
    build_small_cnn,
    compute_linear_logits,
    create_random_images,
    predict_classes,
)

import attacks
import bfnet
import halftone
from attacks import cleverhans_adapter
from prefilter import backend, random

LINF = attacks.Linf(0.05)
THREATS = [LINF, attacks.L2(0.6), attacks.RatioLinf(1.08), attacks.RatioL2(1.3), attacks.L1(3)]


UNTARGETED = [
    lambda threat: attacks.FAB(threat, 3, 2),
    lambda threat: attacks.NearestBoundary(threat, 3, 2),
    lambda threat: attacks.DiverseRestarts(threat, 3, 2),
    lambda threat: attacks.BoundarySearch(threat, 0.25, 1),
]


def name(value):
    return type(value).__name__


def create_fixed_budget_attacks(threat, **more):
    apgd = attacks.APGD(threat, 8, **more)
    return [
        attacks.FGSM(threat, **more),
        attacks.PGD(threat, 4, **more),
        attacks.MIM(threat, 3, **more),
        apgd,
        attacks.Square(threat, 30, **more),
        attacks.RandomSearch(threat, 30, **more),
        attacks.EOT(apgd, 2, 0.01),
        attacks.Restarts(apgd, 2),
        attacks.Chain(apgd, attacks.RandomSearch(threat, 30, **more)),
        *[attack(threat) for attack in UNTARGETED if not more and name(threat) in ("Linf", "L2")],
        attacks.Transfer(apgd),
    ]


def create_minimum_norm_attacks(**more):
    return [attacks.DeepFool(**more), attacks.CarliniWagnerL2(searches=3, steps=30, **more), attacks.LBFGS(3, **more)]


ALL_ATTACKS = create_fixed_budget_attacks(LINF) + create_minimum_norm_attacks()


@pytest.fixture(scope="module")
def target_model():
    model = build_small_cnn(bfnet.BilateralFilter(3), extras=[layers.BatchNormalization(), layers.Dropout(0.5)])
    return model, attacks.Oracle(model, create_random_images(5), batch_size=2)


@pytest.mark.parametrize("attack", ALL_ATTACKS, ids=name)
@pytest.mark.both_backends
def test_batches_preserve_the_order_of_images(attack, target_model):
    model, compiled_model = target_model
    images, before = create_random_images(5), model.get_weights()
    labels = predict_classes(model, images)
    labels[3] = (labels[3] + 1) % 5
    result = attack(compiled_model, images, labels, seed=3)
    np.testing.assert_array_equal(result.predictions, predict_classes(model, result.images))
    np.testing.assert_array_equal(result.success, result.predictions != labels)
    nearest = np.abs(result.images[:, None] - images[None]).sum(axis=(2, 3, 4)).argmin(axis=1)
    assert nearest.tolist() == [0, 1, 2, 3, 4]
    assert result.success[3] and result.broken[3] and result.distance[3] == 0
    assert (result.broken >= result.success).all()
    np.testing.assert_array_equal(attack(compiled_model, images, labels, seed=3).images, result.images)
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("threat", THREATS, ids=name)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**31))
def test_no_attack_leaves_its_budget_or_the_pixel_range(threat, target_model, seed):
    model, compiled_model = target_model
    images = create_random_images(2, seed=seed)
    for attack in create_fixed_budget_attacks(threat)[:-1]:
        result = attack(compiled_model, images, predict_classes(model, images), seed)
        for adversarial in (result.images.astype(np.float64), result.worst_images.astype(np.float64)):
            assert adversarial.min() >= 0 and adversarial.max() <= 1
            change, limit = adversarial - images, threat.eps
            if "Ratio" in name(threat):
                assert (adversarial[images == 0] == 0).all()
                change = np.log(np.where(images > 0, adversarial, 1) / np.where(images > 0, images, 1))
                limit = np.log(limit) if name(threat) == "RatioLinf" else limit
            order = {"1": 1, "2": 2}.get(name(threat)[-1], np.inf)
            assert np.linalg.norm(change.reshape(2, -1), order, axis=1).max() <= limit + 1e-5 * max(limit, 1)


@pytest.mark.parametrize("attack", create_fixed_budget_attacks(attacks.Linf(0))[:6], ids=name)
def test_a_zero_budget_changes_nothing(attack, target_model):
    images = create_random_images(4)
    result = attack(target_model[1], images, predict_classes(target_model[0], images))
    np.testing.assert_array_equal(result.images, images)
    assert not result.broken.any()


@pytest.mark.parametrize(
    "attack",
    create_fixed_budget_attacks(attacks.Linf(0.3), targeted=True)[1:4] + create_minimum_norm_attacks(targeted=True),
    ids=name,
)
def test_targeted_attacks_reach_their_target_and_need_one(attack):
    problem = LinearProblem(4, count=4)
    targets = (problem.labels + 2) % 4
    result = attack(problem.model, problem.images, problem.labels, targets=targets)
    np.testing.assert_array_equal(predict_classes(problem.model, result.images), targets)
    with pytest.raises(ValueError, match="targets"):
        attack(problem.model, problem.images, problem.labels)


@pytest.mark.parametrize("attack", ALL_ATTACKS[:4] + create_minimum_norm_attacks(), ids=name)
def test_nan_gradients_never_give_nan_images(attack):
    result = attack(lambda x: compute_linear_logits(x + ops.sqrt(x - x)), HALF, [0])
    assert np.isfinite(result.images).all()
    assert result.nan_gradients > 0


def test_a_failed_minimum_norm_attack_has_no_distance():
    result = attacks.DeepFool()(lambda x: compute_linear_logits(x) + np.float32([5, 0]), HALF, [0])
    assert not result.success[0] and result.distance[0] == np.inf


@pytest.mark.both_backends
@pytest.mark.parametrize(
    "build",
    [attacks.FGSM, attacks.PGD, attacks.APGD, lambda _: attacks.DeepFool(5)],
    ids=["FGSM", "PGD", "APGD", "DeepFool"],
)
def test_a_gradient_attack_estimates_a_missing_gradient_or_raises(build):
    problem = LinearProblem(2, count=6)
    attack = build(attacks.Linf(problem.find_median_budget(np.inf)))

    def classify(images):
        return np.asarray(images).reshape(len(images), -1) @ problem.weights + problem.bias

    assert attack(classify, problem.images, problem.labels).success.sum() == (6 if attack.minimizes_norm else 3)
    with pytest.raises(ValueError, match="BoundarySearch"):
        attack(lambda images: np.eye(2)[classify(images).argmax(axis=1)], problem.images, problem.labels)


def test_a_gradient_attack_uses_the_logits_behind_an_argmax():
    problem = LinearProblem(2, count=12)
    attack = attacks.PGD(attacks.Linf(problem.find_median_budget(np.inf)))
    result = attack(lambda x: ops.one_hot(ops.argmax(problem.model(x), axis=1), 2), problem.images, problem.labels)
    assert result.success.sum() == 6


def test_nan_logits_count_as_misclassified():
    result = attacks.FGSM(LINF)(lambda x: compute_linear_logits(x) * float("nan"), HALF, [0])
    assert result.success[0] and result.predictions[0] == -1


@pytest.mark.parametrize("kind", [attacks.Linf, attacks.L2])
@pytest.mark.parametrize("attack", [attacks.FGSM, attacks.PGD, attacks.MIM])
def test_the_scale_of_the_logits_does_not_matter(attack, kind):
    problem = LinearProblem(2, count=12)
    attack = attack(kind(problem.find_median_budget(2 if kind is attacks.L2 else np.inf)))
    for scale in (1e-9, 1e4):
        assert (
            attack(lambda x, scale=scale: scale * problem.model(x), problem.images, problem.labels).success.sum() == 6
        )


@pytest.mark.both_backends
def test_a_saturated_softmax_is_removed_without_modifying_the_model():
    problem = LinearProblem(2, count=12)
    model = keras.Sequential([problem.model, layers.Rescaling(1000.0), layers.Softmax()])
    assert (
        attacks.PGD(attacks.Linf(problem.find_median_budget(np.inf)))(
            model, problem.images, problem.labels
        ).success.sum()
        == 6
    )
    np.testing.assert_allclose(np.asarray(model(problem.images)).sum(axis=1), 1, atol=1e-6)


@pytest.mark.skipif(not backend.IS_TENSORFLOW, reason="CleverHans runs on TensorFlow")
@pytest.mark.parametrize("threat", THREATS[:2], ids=name)
def test_our_loop_and_the_adapter_equal_plain_cleverhans(threat, monkeypatch):
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    model, images = build_small_cnn(), create_random_images(4)
    labels = predict_classes(model, images)
    pgd = attacks.PGD(threat, 5, threat.eps / 3, random_start=False)
    norm = np.inf if threat is LINF else 2
    plain = projected_gradient_descent(model, images, threat.eps, threat.eps / 3, 5, norm, None, 0.0, 1.0, labels)
    suite = [pgd, attacks.PGD(threat, 5), attacks.FGSM(threat), attacks.MIM(threat, 5)]
    theirs = [attack(model, images, labels) for attack in suite]
    np.testing.assert_allclose(theirs[0].images, plain, atol=1e-5)
    monkeypatch.setattr(cleverhans_adapter, "can_run", lambda *_: False)
    for attack, expected in zip(suite, theirs, strict=True):
        ours = attack(model, images, labels)
        assert (expected.engine, ours.engine) == ("cleverhans", "defenselab")
        np.testing.assert_allclose(ours.images, expected.images, atol=1e-5)


def test_a_step_larger_than_the_budget_stays_in_the_ball():
    model, images = build_small_cnn(), create_random_images(4)
    result = attacks.PGD(attacks.L2(1.0), 5, 3.0)(model, images, predict_classes(model, images))
    assert result.engine == "defenselab"
    assert 0.8 < result.distance.min() <= result.distance.max() <= 1 + 1e-5


def test_random_starts_are_uniform_in_the_ball():
    images = np.full((4000, 2, 1, 1), 0.5, np.float32)
    for threat in (attacks.Linf(0.01), attacks.L2(0.01)):
        radii = threat.compute_distance(images, np.asarray(threat.sample_start(images, random.create_seed(0)))) / 0.01
        # In two dimensions the fraction within radius r is r².
        np.testing.assert_allclose(np.quantile(radii**2, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.03)


def test_pgd_returns_its_last_iterate_and_its_best_candidate():
    model, images = build_small_cnn(halftone.Halftone()), create_random_images(60)
    result = attacks.PGD(attacks.Linf(0.004), 20)(model, images, predict_classes(model, images))
    assert result.broken.sum() > result.success.sum()
    np.testing.assert_array_equal(predict_classes(model, result.worst_images), result.worst_predictions)


def test_a_changed_sigma_is_seen_by_the_next_attack():
    layer = bfnet.BilateralFilter(3, 1.0, 0.05)
    model, images = build_small_cnn(layer), create_random_images(4)
    attack, labels = attacks.FGSM(LINF), predict_classes(model, images)
    first = attack(model, images, labels)
    layer.sigma_range = 1.0
    expected = attack(build_small_cnn(bfnet.BilateralFilter(3, 1.0, 1.0)), images, labels)
    np.testing.assert_array_equal(attack(model, images, labels).images, expected.images)
    assert not np.array_equal(first.images, expected.images)


@pytest.mark.skipif(not backend.supports_dynamic_batch_size(), reason="JAX pads its batches")
def test_broken_images_cost_no_more_passes():
    problem = LinearProblem(2)
    result = attacks.APGD(attacks.Linf(problem.find_median_budget(np.inf)), 50)(
        problem.model, problem.images, problem.labels, batch_size=8
    )
    assert 20 * 51 + 20 <= result.backward_passes <= 20 * 51 + 20 * 2
    assert result.forward_passes == result.backward_passes + 40


@pytest.mark.both_backends
def test_refilling_a_batch_traces_the_model_no_further():
    problem, calls = LinearProblem(2), []

    def counted(images):
        calls.append(1)
        return problem.model(images)

    compiled_model, attack = (
        attacks.Oracle(counted, problem.images, 8),
        attacks.APGD(attacks.Linf(problem.find_median_budget(np.inf)), 5),
    )
    attack(compiled_model, problem.images[:8], problem.labels[:8])
    calls.clear()
    assert attack(compiled_model, problem.images, problem.labels).success.sum() == 20
    assert not calls


@pytest.mark.skipif(not backend.supports_dynamic_batch_size(), reason="JAX always compiles")
def test_a_short_attack_skips_compiling_and_finds_the_same():
    inner, traced = build_small_cnn(bfnet.BilateralFilter(3)), []

    def model(images):
        traced.append(backend.is_traced())
        return inner(images)

    images, attack = create_random_images(4), attacks.PGD(LINF, 3)
    labels = predict_classes(inner, images)
    plain = attack(model, images, labels)
    assert not any(traced)
    np.testing.assert_allclose(attack(attacks.Oracle(model, images), images, labels).images, plain.images, atol=1e-6)
    assert any(traced)


@pytest.mark.both_backends
def test_a_random_model_is_seeded_and_unmodified():
    inner = build_small_cnn(extras=[layers.BatchNormalization(), layers.Dropout(0.3)])
    images, before = create_random_images(4), [np.array(variable) for variable in inner.variables]
    compiled_model = attacks.Oracle(lambda x: inner(x, training=True), images)
    labels, attack = compiled_model.compute_logits(images).argmax(axis=1), attacks.EOT(attacks.PGD(LINF, 3), 3)
    assert compiled_model.is_random
    np.testing.assert_array_equal(
        attack(compiled_model, images, labels).images, attack(compiled_model, images, labels).images
    )
    for old, new in zip(before, inner.variables, strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.both_backends
def test_a_numpy_classifier_can_be_attacked():
    def plain(images):
        return np.stack([np.asarray(images).sum(axis=(1, 2, 3)) / 2 - 0.8, np.zeros(len(images))], axis=1)

    assert attacks.Square(attacks.Linf(0.11), 100)(plain, HALF, [0]).success[0]
    assert np.isfinite(attacks.PGD(LINF, 2)(plain, HALF, [0]).images).all()


def test_a_search_that_leaves_its_budget_is_caught():
    @dataclasses.dataclass(frozen=True)
    class OverBudgetAttack(attacks.FGSM):
        def search_with_output(self, model, inputs, seed):
            return attacks.FGSM(attacks.Linf(0.2)).search_with_output(model, inputs, seed)

    with pytest.raises(AssertionError, match="left its budget"):
        OverBudgetAttack(LINF)(compute_linear_logits, HALF, [0])


@pytest.mark.parametrize("labels", [np.uint8([0]), [[0]], [[1.0, 0.0]]])
def test_label_forms(labels):
    assert attacks.FGSM(attacks.Linf(0.11))(compute_linear_logits, HALF, labels).predictions.tolist() == [1]


@pytest.mark.parametrize(
    "images, labels, message",
    [
        (HALF - 1, [0], r"range \[-0.5"),
        (HALF * 510, [0], "255"),
        (HALF * np.nan, [0], "nan"),
        (HALF, [2], "from 0 to 1"),
        (HALF, [0.5], "integers"),
        (HALF, [0, 1], "for 1 images"),
        (HALF[0], [0], "batch, height"),
    ],
)
def test_bad_input_is_named(images, labels, message):
    with pytest.raises(ValueError, match=message):
        attacks.FGSM(LINF)(compute_linear_logits, images, labels)


def test_an_eps_in_pixel_levels_gets_a_hint():
    with pytest.raises(ValueError, match="8/255"):
        attacks.Linf(8)


def test_an_array_of_budgets_is_refused_by_name():
    with pytest.raises(ValueError, match="`eps` to be one number"):
        attacks.Linf(np.array([0.1, 0.2]))


@pytest.mark.both_backends
def test_a_softmax_operation_in_float16_is_removed():
    problem = LinearProblem(4, count=12)
    model = keras.Sequential([problem.model, layers.Rescaling(30.0), layers.Lambda(ops.softmax, dtype="mixed_float16")])
    result = attacks.CarliniWagnerL2()(model, problem.images, problem.labels)
    np.testing.assert_allclose(result.distance, problem.compute_distances(2), rtol=0.1)


def test_repeated_calls_reuse_a_trace_only_while_the_model_is_unchanged(monkeypatch):
    problem, built = LinearProblem(2, count=12), []
    model, initialize = keras.Sequential([problem.model, layers.Rescaling(1.0)]), attacks.Oracle.__init__
    monkeypatch.setattr(attacks.Oracle, "__init__", lambda *args: built.append(1) or initialize(*args))
    attack = attacks.FGSM(attacks.Linf(0))
    for _ in range(4):
        assert not attack(model, problem.images, problem.labels).success.any()
    assert len(built) <= 2
    model.layers[1].scale = -1.0
    for _ in range(3):
        assert attack(model, problem.images, problem.labels).success.all()
    problem.model.set_weights([-problem.weights, -problem.bias])
    assert not attack(model, problem.images, problem.labels).success.any()
