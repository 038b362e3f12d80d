"""The level and the power of `hsic` on the designs of `tests/designs.py`, and on harder ones."""

from functools import partial

import numpy as np
import pytest
from scipy.stats import binom

import daskdep
from tests.designs import DESIGNS, HARD_DESIGNS, NONLINEAR_DESIGNS, add_monthly_dates
from tests.hsic_alternatives import ALTERNATIVES
from tests.statistical.calibration import (
    FALSE_ALARM_PROBABILITY,
    LEVEL,
    assert_calibrated,
    count_rejections,
)

HSIC_DESIGNS = [d for d in (*DESIGNS, *HARD_DESIGNS, *NONLINEAR_DESIGNS) if d != "unequal_donors"]
QUICK_PERMUTATIONS = 63


def rejects_by_hsic(x, y, seed, **keywords):
    return daskdep.hsic(x, y, seed=seed, **keywords)["p_value"] <= LEVEL


REJECTS = {"hsic": rejects_by_hsic}
rejects_quickly = partial(rejects_by_hsic, n_permutations=QUICK_PERMUTATIONS)


@pytest.mark.parametrize("design", HSIC_DESIGNS)
def test_level(design):
    assert_calibrated(rejects_quickly, design, 12)


@pytest.mark.slow
@pytest.mark.parametrize("design", HSIC_DESIGNS)
@pytest.mark.parametrize("method", REJECTS)
def test_level_in_many_trials(method, design):
    assert_calibrated(REJECTS[method], design, 500)


def test_scale_that_donors_share_between_views_is_dependence():
    assert count_rejections(rejects_quickly, "unequal_donors", 2) == 2


@pytest.mark.parametrize(
    "design", ["season", "random_walk", "few_donors", "nonlinear_confounder", "scale_confounder"]
)
def test_power(design):
    assert count_rejections(rejects_quickly, design, 8, correlation=0.5) >= 7


@pytest.mark.parametrize("name", ["sine_8_periods", "square_in_1_of_50", "interaction"])
def test_power_against_nonlinear_alternative(name):
    samples = (ALTERNATIVES[name](np.random.default_rng(seed)) for seed in range(10))
    assert sum(bool(rejects_quickly(x, y, 0)) for x, y in samples) >= 6


def make_confounded_counts(rng):
    covariate = rng.standard_normal(240)
    return *rng.poisson(np.exp(covariate - 1), (2, 240)).astype(float), {"covariates": covariate}


def make_shared_scale(rng):
    covariates = rng.standard_normal((240, 2))
    return *rng.standard_normal((2, 240)) * np.exp(covariates[:, 0]), {"covariates": covariates}


def make_single_index_confounding(rng):
    covariates = rng.standard_normal((240, 5))
    views = rng.standard_normal((2, 240)) + 2 * np.tanh(covariates.sum(axis=1))
    return *views, {"covariates": covariates}


def make_unrelated_donor_scales(rng):
    groups = rng.integers(20, size=240)
    scales = 10 ** rng.random((2, 20))[:, groups]
    return *scales * rng.standard_normal((2, 240)), {"groups": groups}


def make_seasonal_rainfall(rng):
    values = rng.standard_normal((2, 240, 1)) + 1.5 * np.cos(np.arange(240)[:, None] * np.pi / 6)
    return *map(add_monthly_dates, np.maximum(values, 0) ** 2), {}


@pytest.mark.parametrize(
    "make_views",
    [
        make_confounded_counts,
        make_shared_scale,
        make_single_index_confounding,
        make_unrelated_donor_scales,
        make_seasonal_rainfall,
    ],
)
def test_level_if_nuisance_changes_distribution_shape(make_views):
    samples = [make_views(np.random.default_rng(seed)) for seed in range(30)]
    count = sum(bool(rejects_quickly(x, y, 0, **keywords)) for x, y, keywords in samples)
    assert count <= binom.isf(FALSE_ALARM_PROBABILITY, len(samples), LEVEL)
