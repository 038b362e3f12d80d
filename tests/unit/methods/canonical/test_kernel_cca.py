import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

import daskdep
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    make_factor_views,
    standardize_columns,
)


def make_cosine_views(rng, n_samples):
    x, y = rng.standard_normal((2, n_samples, 3))
    y[:, 0] = np.cos(2 * x[:, 0]) + y[:, 0] / 10
    return x, y


def test_exact_solution_solves_dual_problem(rng):
    x, y = make_cosine_views(rng, 80)
    centering, ridge = np.eye(80) - 1 / 80, 0.01
    x_gram, y_gram = (
        centering @ np.exp(-cdist(view, view, "sqeuclidean") / (2 * 1.5**2)) @ centering
        for view in map(standardize_columns, (x, y))
    )
    x_smoother, y_smoother = (
        gram @ np.linalg.inv(gram + 79 * ridge * np.eye(80)) for gram in (x_gram, y_gram)
    )
    values, vectors = scipy.linalg.eig(x_smoother @ y_smoother)
    top = np.argsort(-values.real)[:2]
    result = daskdep.kernel_cca(x, y, bandwidth=1.5, ridge=ridge)
    np.testing.assert_allclose(result["singular_value"], np.sqrt(values.real[top]), rtol=1e-6)
    np.testing.assert_allclose(
        compute_abs_correlation(result["x/scores"], vectors.real[:, top]), 1, rtol=1e-6
    )
    np.testing.assert_allclose(
        result["correlation"], compute_abs_correlation(result["x/scores"], result["y/scores"])
    )


def test_linear_kernel_gives_cca(rng):
    x, y, _ = make_factor_views(rng, 600, (5, 4))
    result = daskdep.kernel_cca(x, y, kernel="linear", ridge=0.2)
    expected = daskdep.cca(x, y, n_components=2, ridge=0.2)
    np.testing.assert_allclose(result["correlation"], expected["correlation"], rtol=1e-8)
    heldout = result["heldout_correlation"], expected["heldout_correlation"]
    np.testing.assert_allclose(*heldout, atol=0.01)


@pytest.mark.parametrize(("n_samples", "options"), [(200, {}), (6000, {"n_landmarks": 64})])
def test_nonlinear_dependence_generalizes(rng, n_samples, options):
    result = daskdep.kernel_cca(*make_cosine_views(rng, n_samples), n_components=1, **options)
    x, y = make_cosine_views(rng, 2000)
    new = daskdep.transform(result, x=x, y=y)
    test_correlation = compute_abs_correlation(new["x/scores"], new["y/scores"])
    assert test_correlation > 0.88
    assert test_correlation - 0.15 < result["heldout_correlation"] < test_correlation + 0.03
    assert result["p_value"] < 0.01
    np.testing.assert_allclose(result["x/scores"].std(ddof=1), 1, rtol=1e-6)


def test_outlier_does_not_dominate_heldout_correlation(rng):
    x, y = rng.standard_normal((2, 2150, 3))
    y[:, 0] = x[:, 0] ** 2 + y[:, 0] / 4
    x[0, 1] = 6
    result = daskdep.kernel_cca(x[:150], y[:150], n_components=1, n_permutations=0)
    new = daskdep.transform(result, x=x[150:], y=y[150:])
    assert (
        abs(
            result["heldout_correlation"]
            - compute_abs_correlation(new["x/scores"], new["y/scores"])
        )
        < 0.07
    )


def test_noise_is_not_significant(rng):
    result = daskdep.kernel_cca(*rng.standard_normal((2, 150, 200)))
    assert np.abs(result["heldout_correlation"]).max() < 0.3
    assert result["p_value"][0] > 0.05


def test_classes_use_delta_kernel(rng):
    x = rng.standard_normal((150, 2))
    result = daskdep.kernel_cca(x, np.where(np.hypot(*x.T) > 1.2, "outer", "inner"))
    assert result.attrs["chosen"]["n_components"] == 1
    assert result["heldout_correlation"] > 0.75


def test_infeasible_parameters_raise_input_error(rng):
    with pytest.raises(daskdep.InputError, match="nystrom"):
        daskdep.kernel_cca(*make_cosine_views(rng, 6000), approximation="exact")
    with pytest.raises(daskdep.InputError, match="ridge=0"):
        daskdep.kernel_cca(*make_cosine_views(rng, 40), ridge=0)
