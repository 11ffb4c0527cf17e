"""The L1 threat against general-purpose solvers, and its attacks against the closed form."""

import numpy as np
import pytest
from reference_models import LinearProblem, create_random_images
from scipy import optimize

import attacks

pytestmark = pytest.mark.both_backends


@pytest.mark.parametrize("eps", [0, 0.3, 2, 50])
def test_the_projection_and_the_linear_maximum_match_scipy(eps):
    images, threat = create_random_images(4, (2, 2, 3)), attacks.L1(eps)
    steps = np.random.default_rng(1).normal(size=images.shape).astype(np.float32)
    projected, maxima = np.asarray(threat.project(images, images + steps)), threat.maximize_linear(images, steps)
    for image, step, *results in zip(
        *(np.reshape(x, (4, -1)) for x in (images, steps, projected, maxima)), strict=True
    ):
        bounds, sizes = [(0, limit) for limit in np.where(step > 0, 1 - image, image)], np.abs(step).astype(float)
        constraint = optimize.LinearConstraint(np.ones(12), ub=eps)
        nearest = optimize.minimize(
            lambda x, sizes=sizes: ((x - sizes) ** 2).sum(),
            np.zeros(12),
            bounds=bounds,
            constraints=constraint,
            tol=1e-9,
        )
        maximum = optimize.linprog(-sizes, np.ones((1, 12)), [eps], bounds=bounds)
        for actual, expected in zip(results, (nearest.x, maximum.x), strict=True):
            np.testing.assert_allclose(actual, image + np.sign(step) * expected, atol=1e-3)


@pytest.mark.parametrize("build", [attacks.APGD, lambda threat: attacks.Square(threat, 1500)], ids=["APGD", "Square"])
def test_attacks_reach_the_optimum_of_a_linear_model(build):
    problem = LinearProblem(2)
    slopes = np.abs(problem.weights[:, 0] - problem.weights[:, 1])
    # No perturbation this small reaches 0 or 1, so all of it goes to the steepest pixel.
    distances = np.abs(problem.logits[:, 0] - problem.logits[:, 1]) / slopes.max()
    eps = float(np.median(distances))
    is_broken = build(attacks.L1(eps))(problem.model, problem.images, problem.labels).broken
    assert eps < 0.35 and is_broken[distances < 0.97 * eps].all() and not is_broken[distances > eps].any()
