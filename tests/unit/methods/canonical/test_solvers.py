"""The tall, wide and randomized solvers, and the options that they share."""

import json
from contextlib import suppress
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep.views import column_blocks
from daskdep_workers.monitor import use_monitor
from tests.helpers import Interrupted, InterruptingMonitor, assert_same_values, write_zarr
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    make_factor_views,
    solve_reference_gcca,
    standardize_columns,
)

SOLVERS = ("tall", "wide", "randomised")
for_each_solver = pytest.mark.parametrize("solver", SOLVERS)
TIGHT_OPTIONS = {"n_components": 2, "n_permutations": 0, "tol": 1e-13, "max_iter": 30}


@pytest.fixture
def small_column_blocks(configure):
    configure({"column-block-bytes": 8 * 30 * 25})


@for_each_solver
def test_each_solver_matches_eigenproblem(rng, solver):
    x, y, _ = make_factor_views(rng, 300, (120, 90), n_private=2)
    result = daskdep.cca(x, y, ridge=2.0, solver=solver, **TIGHT_OPTIONS)
    values, scores = solve_reference_gcca([standardize_columns(x), standardize_columns(y)], 2.0)
    np.testing.assert_allclose(result["singular_value"], values[:2], rtol=1e-9)
    np.testing.assert_allclose(
        compute_abs_correlation(result["x/scores"], scores[0][:, :2]), 1, rtol=1e-9
    )
    np.testing.assert_allclose(
        result["correlation"], compute_abs_correlation(*scores)[:2], rtol=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"n_pcs": [6, 0.6]}, {"scale": False}])
def test_solvers_agree_with_all_side_inputs(rng, options):
    x, y, _ = make_factor_views(rng, 400, (410, 80), n_private=2)
    side_inputs = {
        "covariates": rng.standard_normal((400, 2)) + x[:, :2] / 5,
        "sample_weights": rng.integers(0, 4, 400),
        "groups": np.arange(400) // 4,
        "feature_weights": {"x": rng.uniform(0.5, 2, 410)},
        "ridge": 1.0,
    }
    tall, wide, randomized = (
        daskdep.cca(x, y, solver=solver, **side_inputs, **TIGHT_OPTIONS, **options)
        for solver in SOLVERS
    )
    assert_same_values(wide, tall, 1e-8)
    assert_same_values(randomized, tall, 1e-5, skip=["heldout_correlation"])


def test_tall_and_wide_choose_same_ridge(rng):
    x, y, _ = make_factor_views(rng, 60, (90, 40), (0.5, 0.3))
    tall, wide = (daskdep.cca(x, y, n_components=3, solver=solver) for solver in SOLVERS[:2])
    assert tall["x/ridge"] > 0
    assert_same_values(wide, tall, 1e-7)


def test_randomized_solver_finds_weak_factor_among_strong_private_factors(rng):
    x, y, shared = make_factor_views(rng, 1500, (400, 400), (0.2,), n_private=40)
    result = daskdep.cca(x, y, n_components=2, solver="randomised")
    assert compute_abs_correlation(result["x/scores"][:, 0], shared) > 0.93
    assert result["heldout_correlation"][0] > 0.8
    assert abs(result["heldout_correlation"][1]) < 0.2
    assert result["p_value"][0] < 0.01 < result["p_value"][1]
    assert result["converged"]


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_wide_noise_is_regularized_and_not_significant(rng, solver):
    result = daskdep.cca(*rng.standard_normal((2, 400, 500)), n_components=2, solver=solver)
    assert result["x/ridge"] > 0
    assert np.abs(result["heldout_correlation"]).max() < 0.35
    assert result["p_value"][0] > 0.05


@pytest.mark.parametrize("chunks", [(30, 3, 7), (4, 10, 12), (7, 2, 5), "dask", "no_scratch"])
def test_wide_solver_is_invariant_to_chunking(
    rng, tmp_path, small_column_blocks, configure, monkeypatch, chunks
):
    x, y, _ = make_factor_views(rng, 30, (120, 120))
    x[:, 30:60], x[:, 7], y[4] = np.nan, 3, np.nan
    x, y = x.reshape(30, 10, 12), y.reshape(30, 10, 12)
    expected = daskdep.cca(x, y, n_components=2, solver="tall")
    if chunks == "dask":
        views = [da.from_array(view, (8, 3, 5)) for view in (x, y)]
    else:
        configure({"max-column-block-bytes": 8 * 30 * 50})
        if chunks == "no_scratch":
            chunks = (4, 10, 12)
            monkeypatch.setattr(column_blocks, "allocate_scratch_directory", lambda: None)
        views = [write_zarr(tmp_path / name, view, chunks) for name, view in (("x", x), ("y", y))]
    result = daskdep.cca(*views, n_components=2)
    assert result.attrs["chosen"]["solver"] == "wide"
    assert result.attrs["notes"] == expected.attrs["notes"]
    assert result["x/scores"].chunks
    assert_same_values(result, expected)


def test_wide_solver_applies_missing_value_policy(rng, small_column_blocks):
    x, y, _ = make_factor_views(rng, 30, (150, 120))
    x[5, 25:50], y[9, 100] = np.nan, np.inf
    with pytest.raises(daskdep.InputError, match=r"x has .* sample 5, feature 25"):
        daskdep.cca(x, y)
    for missing in "drop", "mean":
        tall, wide = (
            daskdep.cca(x, y, missing=missing, solver=solver, n_components=2)
            for solver in SOLVERS[:2]
        )
        assert_same_values(wide, tall)


def test_absent_chunk_of_wide_view_is_reported(rng, tmp_path):
    x, y, _ = make_factor_views(rng, 30, (150, 120))
    stored = write_zarr(tmp_path / "x", x, (10, 50))
    (tmp_path / "x/c/1/2").unlink()
    with pytest.raises(daskdep.InputError, match="c/1/2"):
        daskdep.cca(stored, y)


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_cluster_result_equals_local_result(rng, tmp_path, small_blocks, solver, request):
    x, y, _ = make_factor_views(rng, 120, (150, 130))
    local = daskdep.cca(x, y, n_components=2, solver=solver)
    request.getfixturevalue("client")
    stored = (write_zarr(tmp_path / name, view, (60, 50)) for name, view in (("x", x), ("y", y)))
    assert_same_values(daskdep.cca(*stored, n_components=2, solver=solver), local, 1e-6)


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_solvers_resume_from_checkpoints(rng, tmp_path, solver):
    x, y, _ = make_factor_views(rng, 60, (150, 130))
    run_cca = partial(
        daskdep.cca, x, y, n_components=2, solver=solver, n_bootstrap=5 * (solver == "wide")
    )
    for checkpoint_count in 1, 2, 3:
        with suppress(Interrupted), use_monitor(InterruptingMonitor(tmp_path, checkpoint_count)):
            run_cca()
    with use_monitor(InterruptingMonitor(tmp_path)):
        resumed = run_cca()
    xr.testing.assert_identical(resumed, run_cca())


def test_covariates_are_regressed_out_in_fit_and_transform(rng):
    x, y, _ = make_factor_views(rng, 200, (5, 4))
    confounders = rng.standard_normal((200, 2)) * [1, 1000]
    design = np.c_[np.ones(200), confounders]
    x, y = (view + design @ rng.standard_normal((3, view.shape[1])) for view in (x, y))
    x_residuals, y_residuals = (view - design @ np.linalg.lstsq(design, view)[0] for view in (x, y))
    result, expected = (
        daskdep.cca(x, y, covariates=confounders),
        daskdep.cca(x_residuals, y_residuals),
    )
    for path in "correlation", "x/weights", "y/loadings", "x/scores":
        np.testing.assert_allclose(result[path], expected[path], atol=1e-6)
    transformed = daskdep.transform(result, x=x, covariates=confounders)["x/scores"]
    np.testing.assert_allclose(transformed, result["x/scores"], atol=1e-8)
    predicted = daskdep.predict(result, x=x, covariates=confounders)["y/predicted"]
    np.testing.assert_allclose(
        predicted,
        y - y_residuals + daskdep.predict(expected, x=x_residuals)["y/predicted"],
        atol=1e-5,
    )
    with pytest.raises(daskdep.InputError, match="covariates"):
        daskdep.transform(result, x=x)


def test_covariates_induce_no_dependence_between_wide_views(rng):
    confounders = rng.standard_normal((60, 6))
    x, y = (
        confounders @ rng.standard_normal((6, 3000)) + rng.standard_normal((60, 3000)) for _ in "xy"
    )
    result = daskdep.cca(x, y, covariates=confounders, n_components=2)
    assert abs(result["heldout_correlation"][0]) < 0.4
    assert result["p_value"][0] > 0.05


def test_integer_sample_weights_equal_repeated_rows(rng):
    x, y, _ = make_factor_views(rng, 100, (5, 4))
    counts = rng.integers(0, 4, 100)
    result = daskdep.cca(x, y, sample_weights=counts, ridge=0.3)
    expected = daskdep.cca(x.repeat(counts, axis=0), y.repeat(counts, axis=0), ridge=0.3)
    for path in "correlation", "x/loadings", "y/mean":
        np.testing.assert_allclose(result[path], expected[path], atol=1e-10)
    np.testing.assert_allclose(daskdep.transform(result, x=x)["x/scores"], result["x/scores"])
    with pytest.raises(daskdep.InputError, match="sample_weights"):
        daskdep.cca(x, y, sample_weights=counts - 1)


def test_groups_prevent_leakage_between_near_duplicates(rng):
    x, y = (rng.standard_normal((40, 150)).repeat(3, axis=0) for _ in "xy")
    x, y = (view + 0.1 * rng.standard_normal(view.shape) for view in (x, y))
    assert daskdep.cca(x, y, n_components=1)["heldout_correlation"][0] > 0.7
    result = daskdep.cca(x, y, n_components=1, groups=[f"g{row // 3}" for row in range(120)])
    assert abs(result["heldout_correlation"][0]) < 0.45
    assert result["p_value"][0] > 0.05


@pytest.mark.parametrize("weights", [[1, 2], {"z": [1]}, "coslat", [-1, 1, 1], [["a"], [1]]])
def test_invalid_feature_weights_raise_input_error(rng, weights):
    with pytest.raises(daskdep.InputError, match="feature_weights"):
        daskdep.cca(*rng.standard_normal((2, 40, 3)), feature_weights=weights)


@pytest.fixture
def winter_fields(shared_data):
    directory = shared_data / "climate_winter"
    files = ("sst_ndjfm_anom.nc", "sst"), ("hgt_djf_1963_2012.nc", "z")
    fields = [xr.load_dataset(directory / file)[name] for file, name in files]
    return *fields, json.loads((directory / "reference.json").read_text())


@pytest.mark.parametrize("n_pcs", [5, 10])
def test_climate_winter_matches_r(winter_fields, n_pcs):
    sst, height, reference = winter_fields
    result = daskdep.cca(sst, height, n_pcs=n_pcs, scale=False, ridge=0, join="position")
    np.testing.assert_allclose(result["correlation"], reference[f"cancor_{n_pcs}_pcs"], atol=1e-8)
    assert result["x/loadings"].dims == ("latitude", "longitude", "component")
    np.testing.assert_array_equal(np.isnan(result["x/loadings"][..., 0]), np.isnan(sst[0]))


def test_variance_fraction_determines_pc_count(winter_fields):
    sst, height, _ = winter_fields
    result = daskdep.cca(sst, height, n_pcs=0.7, scale=False, join="position")
    assert result.attrs["chosen"]["n_pcs"] == [4, 3]


def test_latitude_weights_survive_saving(winter_fields, tmp_path):
    sst, height, _ = winter_fields
    options = {"n_pcs": 5, "scale": False, "join": "position"}
    result = daskdep.cca(sst, height, feature_weights="coslat", **options)
    weighted = (
        field * np.sqrt(np.cos(np.deg2rad(field.latitude.astype(float)))) for field in (sst, height)
    )
    np.testing.assert_allclose(
        result["correlation"], daskdep.cca(*weighted, **options)["correlation"]
    )
    result.to_zarr(tmp_path / "result.zarr", consolidated=False)
    loaded = xr.open_datatree(tmp_path / "result.zarr", engine="zarr", consolidated=False)
    transformed = daskdep.transform(loaded, x=sst.isel(latitude=slice(None, None, -1)))
    np.testing.assert_allclose(transformed["x/scores"], result["x/scores"], atol=1e-10)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_nutrimouse_matches_r_rcc(shared_data, solver):
    directory = shared_data / "nutrimouse"
    genes, lipids = (pd.read_csv(directory / f"{name}.csv") for name in ("gene", "lipid"))
    result = daskdep.cca(
        genes, lipids, ridge=[0.1, 0.2], scale=False, n_components=21, solver=solver
    )
    expected = json.loads((directory / "reference.json").read_text())["rcc_0.1_0.2"]
    np.testing.assert_allclose(result["singular_value"], expected, atol=1e-10)
