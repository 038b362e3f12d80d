"""Properties of a numeric column that set identifiers apart from measurements."""

import numpy as np
import pandas as pd

MIN_EXPECTED_TIES = 7
"""Random values that should have this many ties have none with probability exp(-7) = 0.001."""
MIN_COUNTER_ROWS = 5
MAX_SERIAL_NUMBER_RATIO = 1.25
"""Of the largest to the smallest. An NHANES cycle, such as 83732 to 93702, has about 1.1."""


def has_id_values(values: pd.Series) -> bool:
    """Return whether integers are evenly spaced, or too dense to be distinct by chance."""
    distinct = np.unique(values.dropna().to_numpy(np.int64))
    if len(distinct) < MIN_COUNTER_ROWS:
        return False
    steps = np.diff(distinct)
    possible_count = steps.sum() // np.gcd.reduce(steps) + 1
    is_sequence = possible_count == len(values) and is_sorted(values)
    return is_sequence or is_implausibly_distinct(len(values), len(distinct), possible_count)


def is_implausibly_distinct(count: int, distinct_count: int, possible_count: float) -> bool:
    """The birthday problem: n values among N have at least n² / 2N ties in expectation."""
    tie_count = count - distinct_count
    return count**2 / (2 * possible_count) > MIN_EXPECTED_TIES * (1 + tie_count)


def is_sorted(values: pd.Series) -> bool:
    is_monotonic = values.is_monotonic_increasing or values.is_monotonic_decreasing
    return len(values) >= MIN_COUNTER_ROWS and is_monotonic


def is_counter(values: pd.Series) -> bool:
    is_long = values.dtype.kind in "iuf" and len(values) >= MIN_COUNTER_ROWS
    return is_long and bool((np.diff(values.to_numpy(float, na_value=np.nan)) == 1).all())


def is_evenly_spaced(values: pd.Series) -> bool:
    steps = np.diff(values.to_numpy(float, na_value=np.nan))
    return np.allclose(steps, steps[0], rtol=0.02, atol=0)


def is_fixed_width(values: pd.Series) -> bool:
    return values.min() > 0 and len(str(int(values.min()))) == len(str(int(values.max())))


def has_common_prefix(values: pd.Series) -> bool:
    """Serial numbers from a large offset vary less than measurements that have no ties."""
    return 0 < values.max() < MAX_SERIAL_NUMBER_RATIO * values.min()
