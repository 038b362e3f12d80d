"""Study designs with two views: independent by default, or sharing a factor of given strength."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from tests.time_series import make_autoregressive

N_SAMPLES = 240
FEATURE_COUNTS = (5, 4)


class Study(NamedTuple):
    x: np.ndarray | xr.DataArray
    y: np.ndarray | xr.DataArray
    keywords: dict


def make_noise(rng, correlation, shapes, draw):
    """Draw two views whose first features have the given correlation."""
    x, y = (draw(shape) for shape in shapes)
    y[:, 0] = correlation * x[:, 0] + np.sqrt(1 - correlation**2) * y[:, 0]
    return x, y


def add_monthly_dates(values):
    times = pd.date_range("1981", periods=len(values), freq="MS")
    return xr.DataArray(values, {"time": times}, ("time", "feature"))


def remove_values(view, rng, fraction):
    """Return a copy in which each value is missing with probability `fraction`."""
    return view * np.where(rng.random(view.shape) < fraction, np.nan, 1)


def make_study(design, rng, correlation=0.0, n=N_SAMPLES, feature_counts=FEATURE_COUNTS):
    """Return a study of one of `DESIGNS`. `correlation` is that of the anomalies or residuals."""
    shapes, months = [(n, count) for count in feature_counts], np.arange(n)[:, None]
    draw = rng.standard_normal
    if design in ("ar", "undated_ar"):
        draw = lambda shape: make_autoregressive(rng, shape) * np.sqrt(1 - 0.9**2)  # noqa: E731
    elif design == "t3":
        draw = lambda shape: rng.standard_t(3, shape)  # noqa: E731
    views, keywords = make_noise(rng, correlation, shapes, draw), {}

    def add_effect(view, effect):
        return view + effect * rng.normal(0, 2, view.shape[1])

    def make_season(view):
        angles = 2 * np.pi * (months / 12 + rng.random(view.shape[1]) / 4)
        return add_effect(view * (1 + 0.6 * np.cos(angles)), np.exp(np.cos(angles)))

    def make_regimes(view):
        regimes = np.cumsum(rng.random(n) < 1 / 30)
        return view + 1.5 * rng.standard_normal((n + 1, view.shape[1]))[regimes]

    if design in ("donors", "few_donors"):
        donor_count = n // 5 if design == "donors" else 4
        weights = rng.uniform(0.4, 1.6, donor_count)
        keywords["groups"] = rng.choice(donor_count, n, p=weights / weights.sum())
    if design.endswith("confounder"):
        keywords["covariates"] = rng.standard_normal((n, 2))
    if design in ("unequal_donors", "nested_donors"):
        keywords["groups"] = rng.integers(20, size=n)
    covariate, groups = keywords.get("covariates", months)[:, :1], keywords.get("groups")
    if design == "nested_donors":
        keywords["groups"] = np.column_stack([groups % 7, groups])

    def add_donor_effects(view, codes=groups):
        return view + rng.standard_normal(view.shape)[codes]

    transforms = {
        "log_normal": lambda view: np.exp(1.5 * view),
        "sparse_counts": lambda view: rng.poisson(0.1 * np.exp(view)).astype(float),
        "random_walk": lambda view: view.cumsum(axis=0),
        "season": make_season,
        "trend": lambda view: add_effect(view, 2 * (months / n) ** 2),
        "regimes": make_regimes,
        "donors": add_donor_effects,
        "few_donors": add_donor_effects,
        "unequal_donors": lambda view: add_donor_effects(view) * 10 ** (groups[:, None] / 19),
        "nested_donors": lambda view: add_donor_effects(add_donor_effects(view), groups % 7),
        "confounder": lambda view: add_effect(view, covariate),
        "nonlinear_confounder": lambda view: add_effect(view, np.cos(2 * covariate)),
        "scale_confounder": lambda view: view * np.exp(covariate),
        "multiplicative_confounder": lambda view: np.exp(view / 2 + 1.5 * covariate),
    }
    views = map(transforms.get(design, np.asarray), views)
    return Study(*(map(add_monthly_dates, views) if design in DATED_DESIGNS else views), keywords)


DATED_DESIGNS = ["ar", "random_walk", "season", "trend", "regimes"]
DESIGNS = [
    "gaussian",
    "log_normal",
    "t3",
    "sparse_counts",
    *DATED_DESIGNS,
    "undated_ar",
    "donors",
    "few_donors",
    "confounder",
]
HARD_DESIGNS = ["unequal_donors", "nested_donors", "scale_confounder"]
"""In "unequal_donors" the views are uncorrelated, but dependent: they share each donor's scale."""
NONLINEAR_DESIGNS = ["nonlinear_confounder", "multiplicative_confounder"]
"""Null designs only for tests that condition on nonlinear functions of the covariates."""
