"""Attacks against closed forms."""

import numpy as np
import pytest
from keras import ops
from reference_models import HALF, LinearProblem, compute_linear_logits

import attacks

pytestmark = pytest.mark.both_backends

MINIMUM_NORM = [attacks.CarliniWagnerL2(), attacks.DeepFool(), attacks.LBFGS()]


def name(attack):
    return type(attack).__name__


@pytest.mark.parametrize("attack", MINIMUM_NORM, ids=name)
def test_minimum_norm_attacks_on_the_linear_model(attack):
    result = attack(compute_linear_logits, HALF, [0])
    assert np.asarray(compute_linear_logits(result.images)).argmax() == 1
    assert result.success[0]
    assert result.distance[0] == pytest.approx(0.2, rel=0.05)


def test_carlini_wagner_reaches_its_confidence():
    result = attacks.CarliniWagnerL2(confidence=0.3)(compute_linear_logits, HALF, [0])
    logits = np.asarray(compute_linear_logits(result.images))[0]
    assert logits[1] - logits[0] >= 0.3
    assert result.distance[0] == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("attack", MINIMUM_NORM, ids=name)
def test_minimum_norm_attacks_find_each_exact_distance(attack, classes):
    problem = LinearProblem(classes, count=20)
    result = attack(problem.model, problem.images, problem.labels, batch_size=8)
    assert result.success.all()
    np.testing.assert_allclose(result.distance, problem.compute_distances(2), rtol=0.05)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("kind, norm", [(attacks.Linf, np.inf), (attacks.L2, 2)])
def test_apgd_finds_the_exact_robust_accuracy(classes, kind, norm):
    problem = LinearProblem(classes)
    eps = problem.find_median_budget(norm)
    result = attacks.APGD(kind(eps), loss="dlr", rivals=9)(problem.model, problem.images, problem.labels, batch_size=16)
    np.testing.assert_array_equal(result.success, problem.compute_distances(norm) < eps)


@pytest.mark.parametrize(
    "make",
    [
        attacks.FGSM,
        attacks.PGD,
        attacks.MIM,
        attacks.APGD,
        lambda threat: attacks.APGD(threat, loss="dlr"),
        lambda threat: attacks.PGD(threat, loss="cw", confidence=0.1),
        lambda threat: attacks.EOT(attacks.PGD(threat), 2, 0.01),
    ],
)
@pytest.mark.parametrize("kind, norm", [(attacks.Linf, np.inf), (attacks.L2, 2)])
def test_gradient_attacks_are_exact_on_two_classes(make, kind, norm):
    problem = LinearProblem(2, count=12)
    eps = problem.find_median_budget(norm)
    result = make(kind(eps))(problem.model, problem.images, problem.labels)
    np.testing.assert_array_equal(result.success, problem.compute_distances(norm) < eps)


def test_square_is_exact_on_two_classes():
    problem = LinearProblem(2, count=12)
    eps = problem.find_median_budget(np.inf)
    result = attacks.Square(attacks.Linf(eps), 1000)(problem.model, problem.images, problem.labels)
    np.testing.assert_array_equal(result.success, problem.compute_distances(np.inf) < eps)
    assert result.backward_passes == 0


@pytest.mark.parametrize(
    "attack, breaks",
    [
        (attacks.PGD(attacks.RatioLinf(1.26), 10, 1.1), True),  # 0.5 / 1.25 is the boundary.
        (attacks.PGD(attacks.RatioLinf(1.24), 10, 1.1), False),
        (attacks.PGD(attacks.RatioL2(0.46), 20, 0.2), True),  # 2 log 1.25 is 0.446.
        (attacks.PGD(attacks.RatioL2(0.44), 20, 0.2), False),
        (attacks.RandomSearch(attacks.Linf(0.12), 500), True),
        (attacks.RandomSearch(attacks.Linf(0.09), 100), False),
        (attacks.Square(attacks.L2(0.21)), True),
    ],
)
def test_budgets_on_either_side_of_the_boundary(attack, breaks):
    assert attack(compute_linear_logits, HALF, [0]).success[0] == breaks


def test_bpda_gives_the_surrogates_gradient_or_the_identitys():
    def rounded(x):
        return ops.round(x * 50) / 50

    pgd = attacks.PGD(attacks.Linf(0.15), random_start=False)
    assert pgd(lambda x: compute_linear_logits(attacks.bpda(rounded)(x)), HALF, [0]).success[0]
    backwards = pgd(lambda x: compute_linear_logits(attacks.bpda(rounded, lambda x: -x)(x)), HALF, [0])
    np.testing.assert_allclose(backwards.images, 0.65, atol=1e-6)


def test_apgd_checkpoints_follow_the_paper():
    assert np.flatnonzero(attacks.APGD(attacks.Linf(0.1)).get_checkpoint_intervals()).tolist() == [
        22,
        41,
        57,
        70,
        80,
        87,
        93,
        99,
    ]


def test_square_with_several_changes_at_once_is_as_exact_and_spends_no_more():
    problem = LinearProblem(2, count=12)
    compiled_model, eps = (
        attacks.Oracle(problem.model, problem.images.repeat(2, axis=0), 24),
        problem.find_median_budget(np.inf),
    )
    result = attacks.Square(attacks.Linf(eps), 2000, together=4)(compiled_model, problem.images, problem.labels)
    np.testing.assert_array_equal(result.success, problem.compute_distances(np.inf) < eps)
    assert 6 * 2000 <= result.forward_passes <= 12 * 2000 + 24


@pytest.mark.parametrize(
    "build", [attacks.FAB, attacks.BoundarySearch, lambda threat: attacks.NearestBoundary(threat, rivals=0)]
)
@pytest.mark.parametrize("kind, norm", [(attacks.Linf, np.inf), (attacks.L2, 2)])
def test_boundary_attacks_find_the_exact_robust_accuracy(build, kind, norm):
    problem = LinearProblem(5, count=12)
    eps = problem.find_median_budget(norm)
    result = build(kind(eps))(problem.model, problem.images, problem.labels)
    np.testing.assert_array_equal(result.success, problem.compute_distances(norm) < eps)


def test_the_l2_square_attack_comes_near_the_exact_distance():
    problem = LinearProblem(2, count=6, shape=(10, 10, 1))
    eps = problem.find_median_budget(2)
    success = attacks.SquareL2(attacks.L2(eps), 1000)(problem.model, problem.images, problem.labels).success
    assert (success >= (problem.compute_distances(2) < 0.7 * eps)).all() and 0 < success.sum() <= 3


def test_a_gradient_attack_follows_boundary_normals_from_labels():
    problem = LinearProblem(2, count=6)
    eps = problem.find_median_budget(2)
    attack = attacks.BoundaryNormal(attacks.FGSM(attacks.L2(eps)), 10)
    result = attack(lambda x: ops.one_hot(ops.argmax(problem.model(x), axis=1), 2), problem.images, problem.labels)
    assert result.success.tolist() == (problem.compute_distances(2) < eps).tolist() and result.backward_passes == 0
