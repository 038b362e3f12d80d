"""Detects serial correlation in rows that have no dates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

MIN_Z_SCORE = 2.5
"""Two independent views both exceed it with probability 4e-5."""
MAX_DEVIATION = 3
"""Values are clipped to this many standard deviations, so that no few rows decide."""


def count_serial_views(
    numeric_views: Sequence[np.ndarray], class_views: Sequence[np.ndarray]
) -> int:
    """Count the serially correlated views. `class_views` hold codes or indicators.

    Classes that form one run each are sorted, which is no autocorrelation. Neither are runs that
    explain the serial correlation of a numeric view: an independent series would not change exactly
    where they do.
    """
    codes = [_encode_classes(view) for view in class_views]
    codes = [own for own in codes if np.count_nonzero(np.diff(own)) > own.max()]
    codes = list(filter(_has_long_runs, codes))
    count = sum(map(is_serially_correlated, numeric_views))
    if count == len(codes) == 1:
        count = sum(is_serially_correlated(_center_runs(v, codes[0])) for v in numeric_views)
    return count + len(codes)


def _encode_classes(view: np.ndarray) -> np.ndarray:
    """Return consecutive codes. A missing label continues the adjacent run."""
    filled = pd.DataFrame(view).ffill().bfill().fillna(0).to_numpy()
    return np.unique(filled, axis=0, return_inverse=True)[1]


def _has_long_runs(codes: np.ndarray) -> bool:
    """Test whether consecutive rows are in the same class more often than by chance."""
    counts, pair_count = np.bincount(codes), len(codes) - 1
    probability = counts @ (counts - 1) / (len(codes) * pair_count)
    excess = np.count_nonzero(np.diff(codes) == 0) - pair_count * probability
    return bool(excess > MIN_Z_SCORE * np.sqrt(pair_count * probability * (1 - probability)))


def _center_runs(rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    count = min(len(rows), len(codes))
    frame, runs = pd.DataFrame(rows[:count]), np.cumsum(np.diff(codes[:count], prepend=0) != 0)
    return (frame - frame.groupby(runs).transform("mean")).to_numpy()


def is_serially_correlated(rows: np.ndarray) -> bool:
    """Test the inner products of consecutive rows for a positive mean.

    A monotone column is ignored: the rows were sorted by it, which is no autocorrelation. A missing
    value counts as the mean.
    """
    rows = np.where(np.isfinite(rows), rows, np.nan)
    rows = rows[~np.isnan(rows).all(axis=1)]
    steps = np.diff(rows, axis=0)
    rows = rows[:, (steps > 0).any(axis=0) & (steps < 0).any(axis=0)]
    if not rows.size:
        return False
    rows = np.nan_to_num(rows - np.nanmean(rows, axis=0))
    limits = MAX_DEVIATION * rows.std(axis=0)
    rows = np.clip(rows, -limits, limits)
    rows -= rows.mean(axis=0)
    # Centering gives two different rows this expected inner product.
    expected = -np.vdot(rows, rows) / (len(rows) * (len(rows) - 1))
    products = np.einsum("ij,ij->i", rows[1:], rows[:-1]) - expected
    return bool(products.sum() > MIN_Z_SCORE * np.linalg.norm(products))
