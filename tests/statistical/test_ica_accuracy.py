"""The error of `ica` on random mixtures of the Bach-Jordan densities."""

import numpy as np
import pytest
from sklearn.decomposition import FastICA

import daskdep
from tests.unit.methods.decomposition.mixtures import (
    add_outliers,
    compute_amari_error,
    compute_cramer_rao_bound,
    draw_mixture,
    load_densities,
)


@pytest.fixture(scope="module")
def densities(shared_data):
    return load_densities(shared_data)


@pytest.mark.slow
def test_error_is_near_cramer_rao_bound_and_under_half_of_fastica(densities):
    measurements = []
    for rng in map(np.random.default_rng, range(16)):
        x, mixing, selected = draw_mixture(densities, 4, 4000, rng)
        unmixings = daskdep.ica(x)["x/unmixing"], FastICA(random_state=0).fit(x).components_
        errors = [compute_amari_error(unmixing, mixing) for unmixing in unmixings]
        measurements.append([*errors, compute_cramer_rao_bound(selected, 4000)])
    error, fastica_error, bound = np.mean(measurements, axis=0)
    assert error < fastica_error / 2
    assert error < 1.25 * bound


def test_single_restarts_converge_to_same_solution(densities):
    x = draw_mixture(densities, 6, 4000, np.random.default_rng(0))[0]
    first, *others = (daskdep.ica(x, n_restarts=1, seed=seed)["x/unmixing"] for seed in range(3))
    for other in others:
        np.testing.assert_allclose(other, first, atol=0.03)


@pytest.mark.parametrize(
    "magnitude",
    [pytest.param(5, marks=pytest.mark.slow), pytest.param(15, marks=pytest.mark.slow), 1e4],
)
def test_error_is_robust_to_outliers(densities, magnitude):
    errors = []
    for rng in map(np.random.default_rng, range(6)):
        x, mixing, _ = draw_mixture(densities, 4, 1000, rng)
        results = daskdep.ica(add_outliers(x, 25, rng, magnitude)), daskdep.ica(x)
        errors.append([compute_amari_error(result["x/unmixing"], mixing) for result in results])
        assert magnitude < 100 or any("outliers" in note for note in results[0].attrs["notes"])
    contaminated_error, clean_error = np.mean(errors, axis=0)
    assert contaminated_error < 1.6 * clean_error
