"""Distinguishes outliers from the rare large values of a sparse source.

The inliers decide: outliers are excluded only if a fit without them makes the inliers' sources
significantly more independent than the fit to all rows does.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.decomposition._ica.newton import compute_log_determinant
from daskdep.methods.decomposition._ica.series import WindowedSeries
from daskdep.stats.outliers.multivariate import fit_inlier_ellipsoid
from daskdep_workers.kernels.decomposition.source_entropy import estimate_entropy
from daskdep_workers.kernels.decomposition.windows import LagWindows

BOX_QUANTILES = (0.005, 0.995)
BOX_MARGIN_FRACTION = 0.25
ENTROPY_BANDWIDTH = 0.25
MIN_GAIN_PER_PARAMETER = 2.0
"""In nats per entry of the unmixing matrix. Overfitting Gaussian inliers gains about half of it."""


class Inliers(NamedTuple):
    windows: LagWindows
    whitening: np.ndarray
    """The robust whitening, as an unmixing matrix."""


def find_inliers(windows: LagWindows, whitening: np.ndarray) -> Inliers | None:
    """Return the windows that contain no outlier, or None if there is nothing to exclude."""
    whitened = windows.compute_sources(whitening)
    ellipsoid = fit_inlier_ellipsoid(whitened[0])
    # A singular ellipsoid means that the inliers lack one of the sources entirely.
    if not ellipsoid.has_influential_outliers or ellipsoid.is_singular:
        return None
    indices = np.flatnonzero(ellipsoid.contains_points(whitened).all(axis=0))
    if 2 * len(indices) < windows.n_windows:
        return None
    centering = np.column_stack([whitening[:, :-1], -ellipsoid.mean])
    return Inliers(windows.select_windows(indices), ellipsoid.whitening @ centering)


def is_more_independent(windows: LagWindows, unmixing: np.ndarray, baseline: np.ndarray) -> bool:
    """Return whether `unmixing` improves on `baseline` by more than overfitting can."""
    gain = _estimate_mutual_information(windows, baseline)
    gain -= _estimate_mutual_information(windows, unmixing)
    return gain > MIN_GAIN_PER_PARAMETER * (len(unmixing) ** 2 + 1) / windows.n_windows


def _estimate_mutual_information(windows: LagWindows, unmixing: np.ndarray) -> float:
    """The estimate omits a constant that does not depend on `unmixing`."""
    sources = windows.compute_sources(unmixing)
    sources -= sources[0].mean(axis=0)
    scales = sources[0].std(axis=0)
    entropy = estimate_entropy(sources / scales, ENTROPY_BANDWIDTH).value
    return entropy - compute_log_determinant(unmixing / scales[:, None])


def exclude_outliers(
    series: WindowedSeries, inliers: LagWindows, unmixing: np.ndarray
) -> WindowedSeries:
    """Keep the windows within a box around the inliers' sources, which preserves independence.

    If the series is not in memory, its new `n_windows` is estimated from the subsample.
    """
    low, high = np.quantile(inliers.compute_sources(unmixing)[0], BOX_QUANTILES, axis=0)
    margin = (high - low) * BOX_MARGIN_FRACTION
    select_inliers = partial(_select_within_box, unmixing, low - margin, high + margin)
    subsample = select_inliers(series.subsample)
    if series.blocks.is_in_memory:
        return WindowedSeries.from_windows(subsample)
    n_windows = series.n_windows * subsample.n_windows // series.subsample.n_windows
    return WindowedSeries(series.blocks.map(select_inliers), n_windows, subsample)


def _select_within_box(
    unmixing: np.ndarray, low: np.ndarray, high: np.ndarray, windows: LagWindows
) -> LagWindows:
    is_inside = [
        ((low <= sources) & (sources <= high)).all(axis=(0, 2))
        for sources in windows.iter_source_tiles(unmixing)
    ]
    return windows._replace(end_indices=windows.end_indices[np.concatenate(is_inside)])
