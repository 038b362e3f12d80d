"""Groups, nested groups, covariates and time in the tests, intervals and selection frequencies."""

import numpy as np
import pandas as pd
import pytest

import daskdep
from tests.designs import make_study
from tests.unit.methods.canonical.synthetic import make_ar1_series


def make_nested_views(rng, site_count=12, sample_count=4):
    """Return independent views with effects of sites and of their five donors, and the groups."""
    donors = np.arange(5 * site_count).repeat(sample_count)
    x, y = (
        3 * rng.standard_normal((site_count, 3))[donors // 5]
        + rng.standard_normal((5 * site_count, 3))[donors]
        + rng.standard_normal((len(donors), 3)) / 2
        for _ in "xy"
    )
    return x, y, pd.DataFrame({"site": donors // 5, "donor": donors})


def compute_interval_width(result, path):
    return float(result[path].diff("bound").mean())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (daskdep.cca, {}),
        (daskdep.gcca, {}),
        (daskdep.sparse_cca, {"n_features": 2, "n_subsamples": 0}),
        (daskdep.kernel_cca, {"n_landmarks": 16}),
        (daskdep.deca, {"n_restarts": 1, "max_iter": 5}),
    ],
)
def test_nested_groups_remove_site_effects_and_keep_donor_effects(rng, method, options):
    x, y, groups = make_nested_views(rng)
    options = options | {"n_components": 1}
    assert method(x, y, groups=groups, **options)["p_value"][0] > 0.01
    shared = 3 * rng.standard_normal((60, 1))[groups["donor"]]
    assert method(x + shared, y + shared, groups=groups, **options)["p_value"][0] < 0.05


def test_fuse_finds_no_dimension_in_site_effects(rng):
    x, y, groups = make_nested_views(rng)
    assert daskdep.fuse(x, y, groups=groups["donor"].to_numpy())["fused"].size
    assert not daskdep.fuse(x, y, groups=groups)["fused"].size


@pytest.mark.parametrize("sample_count", [4, 100], ids=["rows", "moments"])
def test_bootstrap_resamples_outermost_groups(rng, sample_count):
    x, y, groups = make_nested_views(rng, sample_count=sample_count)
    by_donor, by_site = (
        daskdep.cca(x[:, :1], x[:, :1] + y[:, :1], groups=labels, n_bootstrap=100, n_permutations=0)
        for labels in (groups["donor"].to_numpy(), groups)
    )
    widths = [compute_interval_width(own, "correlation_interval") for own in (by_donor, by_site)]
    assert widths[1] > 1.5 * widths[0]


def test_bootstrap_resamples_blocks_of_undated_series(rng):
    x, y = (make_ar1_series(rng, 1000, 1) for _ in "xy")
    detected, ignored = (
        daskdep.cca(x, x + y, n_bootstrap=100, time_series=value) for value in (None, False)
    )
    widths = [compute_interval_width(own, "correlation_interval") for own in (ignored, detected)]
    assert widths[1] > 2 * widths[0]


@pytest.mark.parametrize("design", ["season", "trend", "undated_ar", "few_donors", "confounder"])
def test_selection_frequency_counts_only_conditional_dependence(rng, design):
    x, y, keywords = make_study(design, rng)
    result = daskdep.sparse_cca(x, y, n_components=1, n_features=5, **keywords)
    assert result["x/selection_frequency"].max() <= 0.6
    x, y, keywords = make_study(design, rng, 0.7)
    result = daskdep.sparse_cca(x, y, n_components=1, n_features=5, **keywords)
    frequencies = result["x/selection_frequency"].values[:, 0]
    assert frequencies[0] == 1
    assert frequencies[1:].mean() <= 0.3


def test_gaussian_bottleneck_conditions_on_covariates(rng):
    x, y, keywords = make_study("confounder", rng)
    assert daskdep.gaussian_bottleneck(x, y)["information"][0] > 0.5
    assert not daskdep.gaussian_bottleneck(x, y, **keywords)["information"].any()
    x, y, keywords = make_study("confounder", rng, 0.8)
    result = daskdep.gaussian_bottleneck(x, y, **keywords)
    transformed = daskdep.transform(result, x=x, **keywords)
    assert result["information"][0] > 0.3
    np.testing.assert_allclose(transformed["x/scores"], result["x/scores"], atol=1e-8)


def test_gaussian_bottleneck_holds_out_whole_groups(rng):
    groups = np.arange(40).repeat(5)
    x, y = rng.standard_normal((2, 40, 15))[:, groups] + rng.standard_normal((2, 200, 15)) / 10
    assert daskdep.gaussian_bottleneck(x, y)["correlation"][0] > 0.8
    assert daskdep.gaussian_bottleneck(x, y, groups=groups)["correlation"][0] < 0.4
