from itertools import combinations

import numpy as np
import pytest
import xarray as xr

import daskdep
from daskdep.methods.canonical._eigenproblem import compute_leading_eigenpairs
from daskdep.methods.canonical._shared_dimension import compute_largest_eigenvalues
from tests.helpers import run_cli, write_zarr
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    compute_mfeat_accuracies,
    make_ar1_series,
    make_factor_views,
)


@pytest.mark.parametrize(("n_samples", "feature_counts"), [(500, (10, 8, 12)), (50, (200, 200))])
def test_recovers_shared_dimension(rng, n_samples, feature_counts):
    *views, shared = make_factor_views(rng, n_samples, feature_counts, (2, 1, 0.5))
    result = daskdep.fuse(views)
    fused = result["fused"].values
    assert fused.shape == (n_samples, 3)
    np.testing.assert_allclose(fused, sum(group["scores"] for group in result.children.values()))
    assert compute_abs_correlation(fused @ np.linalg.lstsq(fused, shared)[0], shared).min() > 0.9


@pytest.mark.parametrize("time_series", [False, True])
def test_independent_views_give_zero_dimensions(rng, tmp_path, time_series):
    views = {name: make_ar1_series(rng, 200, 5, 0.9 * time_series) for name in "xyz"}
    stored = {name: write_zarr(tmp_path / name, view) for name, view in views.items()}
    flags = ["--time-series"] * time_series
    run_cli("run", "fuse", stored["x"], stored["y"], *flags, "--out", str(tmp_path / "out.zarr"))
    assert xr.open_datatree(tmp_path / "out.zarr")["fused"].shape == (200, 0)
    result = daskdep.fuse(stored, time_series=time_series)
    assert result["fused"].values.shape == (200, 0)
    assert result["x/residual_variance"] == 1
    np.testing.assert_allclose(result["x/residual"], views["x"] - views["x"].mean(axis=0))
    assert daskdep.transform(result, **views)["fused"].shape == (200, 0)


@pytest.mark.parametrize("solver", ["tall", "wide"])
def test_residual_equals_least_squares_residual(rng, solver):
    x, y, _ = make_factor_views(rng, 200, (6, 5), n_private=1)
    x[:, 2] = 7
    result = daskdep.fuse(x, y, n_components=2, solver=solver)
    centered, scores = x - x.mean(axis=0), result["x/scores"].values
    residual = centered - scores @ np.linalg.lstsq(scores, centered)[0]
    np.testing.assert_allclose(result["x/residual"], residual, atol=1e-10)
    fractions = np.delete(residual, 2, axis=1).var(axis=0) / np.delete(x, 2, axis=1).var(axis=0)
    np.testing.assert_allclose(result["x/residual_variance"], fractions.mean())
    assert "fused" not in daskdep.transform(result, x=x)


@pytest.mark.parametrize("ranks", [(300, 200, 150), (700, 2)])
def test_lanczos_matches_dense_eigensolver(rng, ranks):
    whitened = [np.linalg.qr(rng.standard_normal((1000, rank)))[0] for rank in ranks]
    cross = {(i, j): whitened[i].T @ whitened[j] for i, j in combinations(range(len(ranks)), 2)}
    shrinkages = [rng.random(rank) ** np.array([[0], [1]]) for rank in ranks]
    expected = compute_leading_eigenpairs(cross, shrinkages, 1)[0][:, 0]
    np.testing.assert_allclose(
        compute_largest_eigenvalues(cross, shrinkages, rng), expected, rtol=1e-4
    )


def test_fused_mfeat_classifies_better_than_principal_components(shared_data):
    fused, principal = compute_mfeat_accuracies(shared_data)
    assert fused > principal + 0.01
