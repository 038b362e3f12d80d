"""The credible intervals of a canonical correlation, for dependent samples."""

import numpy as np
import pytest
from scipy.stats import binom

import daskdep
from tests.statistical.calibration import FALSE_ALARM_PROBABILITY
from tests.time_series import make_autoregressive

CORRELATION = 0.7
GROUPS = np.arange(400) % 20
MISS_RATES = {"bayesian_cca": 0.2, "local_cca": 0.1}
"""The prior of `bayesian_cca` shrinks toward 0, and gives this rate for 45 independent samples."""
PARAMETERS = {
    "bayesian_cca": {"n_chains": 1, "n_warmup": 10, "n_draws": 100, "max_iter": 1},
    "local_cca": {"max_clusters": 1, "n_restarts": 1, "n_warmup": 4, "n_draws": 60},
}


def draw_views(design, rng):
    """Return two views of one feature with `CORRELATION`, and the keywords of the design."""
    if design == "groups":
        values, keywords = rng.normal(2 * rng.standard_normal((20, 2))[GROUPS]), {"groups": GROUPS}
    else:
        values, keywords = make_autoregressive(rng, (len(GROUPS), 2)), {}
    return values[:, 0], values @ [CORRELATION, np.sqrt(1 - CORRELATION**2)], keywords


def get_interval(result):
    return [result[f"correlation_{side}"].item() for side in ("lower", "upper")]


@pytest.mark.parametrize("trial_count", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("design", ["groups", "serial"])
@pytest.mark.parametrize("name", PARAMETERS)
def test_interval_covers_correlation(name, design, trial_count):
    rng, intervals = np.random.default_rng(0), []
    for seed in range(trial_count):
        x, y, keywords = draw_views(design, rng)
        result = getattr(daskdep, name)(x, y, seed=seed, **PARAMETERS[name], **keywords)
        intervals.append(get_interval(result))
    lower, upper = np.transpose(intervals)
    miss_count = np.sum((lower > CORRELATION) | (upper < CORRELATION))
    assert miss_count <= binom.isf(FALSE_ALARM_PROBABILITY, trial_count, MISS_RATES[name])
    # For 400 independent samples the width would be 0.08.
    assert 0.2 < np.mean(upper - lower) < 0.55


def test_intervals_of_wide_views_widen_with_groups():
    rng, groups = np.random.default_rng(1), np.arange(60) % 10
    factor = rng.normal(2 * rng.standard_normal((10, 1))[groups])
    x, y = rng.normal(0.3 * factor + rng.standard_normal((2, 10, 80))[:, groups])
    independent, grouped = (
        daskdep.bayesian_cca(x, y, n_components=1, groups=labels, **PARAMETERS["bayesian_cca"])
        for labels in (None, groups)
    )
    assert grouped.attrs["chosen"]["effective_samples"] < 20
    z_widths = np.diff(np.arctanh([get_interval(grouped), get_interval(independent)]))
    assert z_widths[0] > 1.7 * z_widths[1]
    width, independent_width = (
        (result["x/weights_upper"] - result["x/weights_lower"]).mean()
        for result in (grouped, independent)
    )
    assert width > 1.7 * independent_width
