import numpy as np

import daskdep
from daskdep.contract.examples import make_correlated_views


def test_weights_minimize_bottleneck_objective(rng):
    beta = 4
    x, y = make_correlated_views(rng, 500, correlations=(0.9, 0.6, 0.3))
    joint = np.cov(x, y, rowvar=False)
    marginal = joint[:5, :5]
    conditional = marginal - joint[:5, 5:] @ np.linalg.solve(joint[5:, 5:], joint[5:, :5])

    def compute_information(weights):
        """Return I(T; X) and I(T; Y)."""
        about_x, given_y = (
            np.linalg.slogdet(weights.T @ covariance @ weights + np.eye(4))[1] / 2
            for covariance in (marginal, conditional)
        )
        return np.array([about_x, about_x - given_y])

    result = daskdep.gaussian_bottleneck(x, y, beta=beta)
    weights = result["x/weights"].values
    reported = [result[name].sum() for name in ("compression", "information")]
    np.testing.assert_allclose(compute_information(weights), reported)
    np.testing.assert_array_equal(weights.any(axis=0), [True, True, False, False])
    perturbed = [compute_information(weights + 0.01 * rng.normal(size=(5, 4))) for _ in range(100)]
    assert (np.array(perturbed) @ [1, -beta] > compute_information(weights) @ [1, -beta]).all()


def test_independent_views_give_zero_weights(rng):
    x, y = rng.standard_normal((2, 100, 20))
    assert not daskdep.gaussian_bottleneck(x, y)["x/weights"].any()
