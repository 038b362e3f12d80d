"""Autoregressive prediction of each source from its own past.

`sources` has shape (lags, windows, sources), and `filters` has shape (lags, sources).
"""

from typing import NamedTuple

import numpy as np

NOISE_FLOOR = 1e-4
"""Relative white noise. Without it, a sum of sinusoids would be as predictable as a single one."""


class PredictionFilters(NamedTuple):
    filters: np.ndarray
    """The prediction-error filters, which map a source's window to its innovation."""
    gains: np.ndarray
    """Entry (i, j) is the fraction of source j's variance that passes source i's filter."""


def fit_prediction_filters(sources: np.ndarray) -> PredictionFilters:
    """Regress each source on its own lagged values."""
    by_source = sources.transpose(2, 0, 1).copy()
    autocorrelations = by_source @ by_source.swapaxes(1, 2)
    autocorrelations /= autocorrelations[:, :1, :1] + 1e-300
    autocorrelations += NOISE_FLOOR * np.eye(len(sources))
    filters = np.linalg.inv(autocorrelations)[:, 0].T
    filters /= filters[0]
    return PredictionFilters(filters, np.einsum("li,jli->ij", filters, autocorrelations @ filters))


def compute_innovations(filters: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the prediction errors, with shape (windows, sources)."""
    return sources[0] if len(sources) == 1 else np.einsum("li,lti->ti", filters, sources)


def sum_filtered_products(
    filters: np.ndarray, values: np.ndarray, sources: np.ndarray
) -> np.ndarray:
    """Entry (i, j) sums, over windows, `values[:, i]` times source j filtered by filter i."""
    return np.einsum("li,lij->ij", filters, values.T @ sources)
