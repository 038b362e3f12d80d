"""The counts of components and clusters, and the cell tests, on the designs of a study."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from tests.designs import DESIGNS, HARD_DESIGNS, make_study
from tests.statistical.calibration import assert_calibrated, count_rejections

SHORT_CHAIN = {"n_chains": 1, "n_warmup": 20, "n_draws": 20, "max_iter": 1, "scores": False}
SHORT_MIXTURE_CHAIN = {"n_restarts": 1, "n_warmup": 10, "n_draws": 10}


def rejects_probabilistic_cca(x, y, seed, **keywords):
    return daskdep.probabilistic_cca(x, y, seed=seed, scores=False, **keywords)["n_shared"] > 0


def rejects_bayesian_cca(x, y, seed, **keywords):
    return daskdep.bayesian_cca(x, y, seed=seed, **SHORT_CHAIN, **keywords)["n_shared"] > 0


def rejects_local_cca(x, y, seed, **keywords):
    result = daskdep.local_cca(x, y, seed=seed, **SHORT_MIXTURE_CHAIN, **keywords)
    return result["n_shared"].any()


def rejects_dependency_clustering(x, y, seed, **keywords):
    result = daskdep.dependency_clustering(x, y, seed=seed, max_clusters=3, **keywords)
    return result["n_clusters"] > 1


def rejects_associative_clustering(x, y, seed, **keywords):
    parameters = {"n_clusters": 2, "n_bootstrap": 5, "n_restarts": 1, "max_iter": 20}
    return daskdep.associative_clustering(x, y, seed=seed, **parameters, **keywords)[
        "surprise"
    ].any()


REJECTS = {
    "probabilistic_cca": rejects_probabilistic_cca,
    "bayesian_cca": rejects_bayesian_cca,
    "local_cca": rejects_local_cca,
    "dependency_clustering": rejects_dependency_clustering,
    "associative_clustering": rejects_associative_clustering,
}
POOLED_DESIGNS = ["log_normal", "season", "undated_ar", "donors"]
PLANTED_CLUSTER_CASES = {
    "trend": "dependency_clustering",
    "donors": "associative_clustering",
    "confounder": "local_cca",
}
"""The quick tests run each design with one method, and the slow ones run the other pairs."""
NULL_DESIGNS = [*DESIGNS, *HARD_DESIGNS]


@pytest.mark.parametrize("design", NULL_DESIGNS)
def test_component_count_is_calibrated(design):
    assert_calibrated(rejects_probabilistic_cca, design, 10)


@pytest.mark.parametrize("name", list(REJECTS)[1:])
def test_iterative_methods_allow_for_design(name):
    """Their trials are slow, so one trial of each design is pooled."""
    assert sum(count_rejections(REJECTS[name], design, 1) for design in POOLED_DESIGNS) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("design", NULL_DESIGNS)
@pytest.mark.parametrize("name", REJECTS)
def test_false_positive_rate_is_at_most_level_in_500_trials(name, design):
    assert_calibrated(REJECTS[name], design, 500)


@pytest.mark.parametrize("design", ["gaussian", "random_walk", "season", "donors", "confounder"])
def test_planted_component_is_found(design):
    assert count_rejections(rejects_probabilistic_cca, design, 10, correlation=0.4) >= 8


@pytest.mark.parametrize(
    ("name", "design"),
    [
        pytest.param(name, design, marks=() if name == quick_name else pytest.mark.slow)
        for design, quick_name in PLANTED_CLUSTER_CASES.items()
        for name in PLANTED_CLUSTER_CASES.values()
    ],
)
def test_planted_clusters_are_found(name, design):
    rng = np.random.default_rng(0)
    x, y, keywords = make_study(design, rng)
    shifts = 20 * np.eye(3, 5)[rng.integers(3, size=len(x))]
    x, y = x + shifts, y + shifts[:, :4]
    parameters = {"associative_clustering": {"n_bootstrap": 3}, "local_cca": {"n_draws": 10}}
    result = getattr(daskdep, name)(x, y, n_restarts=1, **parameters.get(name, {}), **keywords)
    if name == "associative_clustering":
        np.testing.assert_array_equal(result["surprise"], 2 * np.eye(3) - 1)
    else:
        assert result["n_clusters"] == 3
    assert daskdep.transform(result, x=x, **keywords).attrs["n_samples"] == len(x)


def test_rows_sorted_by_class_keep_their_clusters():
    rng = np.random.default_rng(0)
    centers = 4 * rng.standard_normal((2, 5, 4)).repeat(60, axis=1)
    result = daskdep.dependency_clustering(*rng.normal(centers), n_restarts=1)
    assert result["n_clusters"] == 5
    assert any("time_series=False" in note for note in result.attrs["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_shuffled_cll_views_have_no_shared_component(shared_data, join):
    x, y = (
        pd.read_csv(shared_data / "cll" / f"{view}.csv.gz", index_col=0)
        for view in ("drugs", "mrna")
    )
    assert rejects_bayesian_cca(x, y, 0, join=join)
    shuffles = (y.set_axis(np.random.default_rng(seed).permutation(y.index)) for seed in range(5))
    assert sum(rejects_bayesian_cca(x, shuffled, 0, join=join) for shuffled in shuffles) <= 1


@pytest.mark.slow
def test_ocean_basins_shifted_by_decades_have_no_shared_component(shared_data):
    """The reconstruction changes every January along low-variance axes, in both basins."""
    sst = xr.load_dataset(shared_data / "climate_global" / "sst.nc")["sst"].sel(lat=slice(30, -30))
    pacific, atlantic = sst.sel(lon=slice(160, 270)), sst.sel(lon=slice(310, 356))
    assert rejects_probabilistic_cca(pacific, atlantic, 0)
    rejections = [
        rejects_probabilistic_cca(x[:-shift], y[shift:].assign_coords(time=x.time[:-shift]), 0)
        for shift in (120, 240, 360)
        for x, y in ((pacific, atlantic), (atlantic, pacific))
    ]
    assert sum(rejections) <= 1
