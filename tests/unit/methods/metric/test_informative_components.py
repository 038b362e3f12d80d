from functools import partial

import numpy as np

import daskdep
from daskdep.methods.metric._mixture_fitting import ConditionalLikelihood
from daskdep.methods.metric.informative_components import ProjectionObjective
from tests.unit.methods.metric.reference import (
    FIXED_DENSITY,
    compute_numerical_gradient,
    make_random_mixture,
    make_supervised_data,
    make_xor_data,
)


def test_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    supervised = make_supervised_data(2 * rng.normal(size=(50, 4)), rng.integers(3, size=50))
    objective = ProjectionObjective(ConditionalLikelihood(supervised.scales, 2.0), 2, 5)
    mixture = make_random_mixture(rng, feature_count=2)
    point = objective.flatten_parameters(rng.normal(size=(4, 2)), mixture)
    loss = partial(objective.compute_loss, supervised.subsample_blocks)
    np.testing.assert_allclose(loss(point)[1], compute_numerical_gradient(loss, point), atol=1e-7)


def test_recovers_plane_in_which_class_means_are_equal():
    rng = np.random.default_rng(0)
    latent, y = make_xor_data(rng, 1000, 8)
    x = latent @ (np.eye(8) + 0.2 * rng.normal(size=(8, 8))) + 5
    result = daskdep.informative_components(x, y)
    embedding, weights = result["embedding"].values, result["x/weights"].values
    assert daskdep.cca(embedding, latent[:, :2])["correlation"].min() > 0.99
    np.testing.assert_allclose(embedding, (x - x.mean(axis=0)) @ weights, atol=1e-9)
    np.testing.assert_allclose(np.cov(embedding.T), np.eye(2), atol=1e-9)
    correlations = np.corrcoef(x.T, embedding.T)[:8, 8:]
    np.testing.assert_allclose(result["x/loadings"], correlations, atol=1e-9)
    assert -0.2 < result["objective"] < 0


def test_components_are_sorted_by_information_and_capped_at_rank():
    x = np.random.default_rng(0).normal(size=(300, 3))
    y = x[:, 2] > 0
    result = daskdep.informative_components(np.tile(x, 2), y, n_components=5, **FIXED_DENSITY)
    assert "capped at 3" in result.attrs["notes"][-1]
    assert result["information_share"][0] > 0.95
    assert result["x/loadings"][2, 0] > 0.98
