"""Group factor analysis on many planted data sets, and on a real multi-omics study."""

import numpy as np
import pytest

import daskdep
from tests.designs import DESIGNS, HARD_DESIGNS
from tests.statistical.calibration import assert_calibrated, count_rejections
from tests.unit.methods.bayesian.gfa import cll
from tests.unit.methods.bayesian.gfa.synthetic import (
    ACTIVITY,
    compute_coverage,
    draw_planted_data,
    get_activity,
    match_factors,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("n_samples", "feature_counts", "options"),
    [
        (300, (60, 50, 40), {}),
        (40, (300, 200, 100), {}),
        (200, (300, 200, 50), {"density": 1}),
        (300, (1000, 800, 200), {"density": 0.03}),
        (300, (100, 80, 60), {"signal": 100}),
    ],
    ids=["small", "few_samples", "dense", "very_sparse", "little_noise"],
)
def test_count_activity_and_coverage(n_samples, feature_counts, options):
    recovered_count, coverages = 0, []
    for seed in range(5):
        data = draw_planted_data(
            n_samples, feature_counts, seed=seed, missing_values=0.1, missing_views=0.15, **options
        )
        result = daskdep.gfa(data.views)
        matches = match_factors(data.factors, result["factors"].values)[1]
        activity = get_activity(result, data.views)
        recovered_count += (
            activity.shape == ACTIVITY.shape and (activity[:, matches] == ACTIVITY).all()
        )
        predicted = daskdep.predict(result, **data.views)
        coverages.append([compute_coverage(data, predicted, name) for name in data.views])
    assert recovered_count >= 4
    np.testing.assert_allclose(np.mean(coverages, axis=0), 0.9, atol=0.03)


def has_shared_factor(x, y, seed, **keywords):
    return daskdep.gfa(x, y, seed=seed, scores=False, n_components=6, **keywords)["n_shared"] > 0


@pytest.mark.parametrize("design", [*DESIGNS, *HARD_DESIGNS])
def test_independent_views_share_no_factor(design):
    assert_calibrated(has_shared_factor, design, 8)


@pytest.mark.parametrize("design", ["gaussian", "ar", "undated_ar", "season", "trend", "donors"])
def test_shared_factor_is_found(design):
    assert count_rejections(has_shared_factor, design, 3, correlation=0.8) == 3


def test_cll_factors_follow_the_markers(shared_data):
    views = cll.load_views(shared_data)
    result = daskdep.gfa({name: view.dropna(how="all") for name, view in views.items()})
    factors = result["factors"].sel(sample=views["mutations"].index.to_numpy())
    assert np.isfinite(factors).all()
    assert np.greater(cll.correlate_markers(views, factors), [0.84, 0.7]).all()


def test_cll_drug_profiles_are_predicted_as_well_as_by_ridge_regression(shared_data):
    score, ridge_score = cll.score_held_out_drugs(cll.load_views(shared_data))
    assert score >= ridge_score


@pytest.mark.parametrize("name", cll.VIEW_NAMES)
def test_shuffled_cll_view_shares_no_factor(shared_data, name):
    views = {key: view.to_numpy() for key, view in cll.load_views(shared_data).items()}
    result = daskdep.gfa(views | {name: np.random.default_rng(0).permutation(views[name])})
    view_counts = get_activity(result, views).sum(axis=0)
    assert (view_counts[result[name]["active"]] == 1).all()
    assert result["n_shared"] >= 2
