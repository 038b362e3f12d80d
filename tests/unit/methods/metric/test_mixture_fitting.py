from functools import partial

import numpy as np
from scipy.special import softmax

from daskdep.methods.metric._mixture_fitting import (
    ConditionalLikelihood,
    JointLikelihood,
    MixtureFit,
)
from tests.unit.methods.metric.reference import (
    compute_numerical_gradient,
    make_random_mixture,
    make_supervised_data,
)


def test_conditional_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    supervised = make_supervised_data(3 * rng.normal(size=(40, 4)), rng.integers(3, size=40))
    likelihood = ConditionalLikelihood(supervised.scales, 2.0)
    loss = partial(likelihood.compute_flat_loss, supervised.subsample_blocks, 5)
    point = likelihood.flatten_mixture(make_random_mixture(rng))
    np.testing.assert_allclose(loss(point)[1], compute_numerical_gradient(loss, point), atol=1e-7)


def test_joint_iteration_matches_em_formulas():
    rng = np.random.default_rng(0)
    supervised = make_supervised_data(rng.normal(size=(300, 4)), rng.integers(3, size=300))
    x, y, start = supervised.subsample.x, supervised.subsample.codes, make_random_mixture(rng)
    squared = ((x[:, None] - start.coefficients * 0.81) ** 2).sum(axis=2)
    posterior = softmax(-squared / (2 * 0.81) + np.log(start.class_proportions.T[y]), axis=1)
    sizes = posterior.sum(axis=0)[:, None]
    likelihood = JointLikelihood(supervised.scales, 0.9)
    mixture = likelihood.fit(supervised.subsample_blocks, MixtureFit(start), 1).mixture
    np.testing.assert_allclose(mixture.coefficients * 0.81, posterior.T @ x / sizes)
    expected_proportions = (posterior.T @ np.eye(3)[y] + 1 / 6) / (sizes + 0.5)
    np.testing.assert_allclose(mixture.class_proportions, expected_proportions)
