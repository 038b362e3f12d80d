"""The false positive rate and the power of a method on the designs of `tests/designs.py`."""

import numpy as np
from scipy.stats import binom

from tests.designs import make_study

LEVEL = 0.05
FALSE_ALARM_PROBABILITY = 1e-3
"""The probability that a cell with exactly the nominal level exceeds the binomial bound."""


def count_rejections(rejects, design, trial_count, correlation=0.0, **shape):
    """Count the trials in which `rejects(x, y, seed=..., **keywords)` is true."""
    count = 0
    for trial in range(trial_count):
        rng = np.random.default_rng([trial, *design.encode()])
        x, y, keywords = make_study(design, rng, correlation, **shape)
        count += bool(rejects(x, y, seed=trial, **keywords))
    return count


def assert_calibrated(rejects, design, trial_count, level=LEVEL, **shape):
    count = count_rejections(rejects, design, trial_count, **shape)
    assert count <= binom.isf(FALSE_ALARM_PROBABILITY, trial_count, level), (count, trial_count)
