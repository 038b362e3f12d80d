"""Per-feature maps, vectorized over features: to bins, ranks or Gaussian kernel features."""

from dataclasses import dataclass, replace

import numpy as np

from daskdep_workers.kernels.gram import compute_median_distance

MAX_QUANTILES = 256
"""The number of values of a feature from which its bandwidth and landmarks are chosen."""
MAX_LANDMARKS = 32
KERNEL_TOLERANCE = 1e-5
"""The mean residual of the kernel's diagonal at which a feature has enough landmarks."""
CLASS_CODE_BANDWIDTH = 0.1
"""On integer codes, a Gaussian kernel of this bandwidth is the delta kernel to within rounding."""
MAX_BATCH_VALUES = 2**20
INVERSE_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class BinEncoder:
    """A step function for each feature: a value in the bin up to `edges[k]` gives `outputs[k]`."""

    edges: list[np.ndarray]
    outputs: list[np.ndarray]
    merged_pair_fractions: np.ndarray
    """The fraction of pairs of reference values that differ but lie in the same bin."""

    @property
    def bin_count(self) -> int:
        """The maximum over the features, if the outputs are bin indices."""
        return int(max(outputs[-1] for outputs in self.outputs)) + 1

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map samples by features to outputs of features by samples."""
        features = zip(self.edges, self.outputs, values.T, strict=True)
        return np.array([output[edges.searchsorted(column)] for edges, output, column in features])

    def count_samples(self, values: np.ndarray) -> list[np.ndarray]:
        """Return each feature's histogram."""
        return [
            np.bincount(edges.searchsorted(column[~np.isnan(column)]), minlength=len(edges) + 1)
            for edges, column in zip(self.edges, values.T, strict=True)
        ]

    def convert_to_ranks(self, histograms: list[np.ndarray]) -> BinEncoder:
        """Return an encoder with the same bins, whose outputs are the mid-ranks in `histograms`."""
        return replace(self, outputs=list(map(_compute_mid_ranks, histograms)))


def _compute_mid_ranks(counts: np.ndarray) -> np.ndarray:
    """Return each bin's mid-rank, scaled to the interval from -0.5 to 0.5."""
    return (counts.cumsum() - counts / 2) / counts.sum() - 0.5


def fit_bin_encoder(reference: np.ndarray, n_bins: int, *, as_ranks: bool = False) -> BinEncoder:
    """Fit at most `n_bins` quantile bins per feature, which map to their indices or mid-ranks.

    Equal values lie in the same bin. With at most `n_bins` distinct values, each has its own.
    NaN is ignored.
    """
    encoder = BinEncoder([], [], np.empty(reference.shape[1]))
    for feature, column in enumerate(reference.T):
        levels, counts = np.unique(column, return_counts=True)
        if np.isnan(levels[-1]) and len(levels) > 1:
            levels, counts = levels[:-1], counts[:-1]
        row_count, tied_pairs = int(counts.sum()), counts @ counts
        if len(levels) == 1:  # The feature's other values are rare, and absent from `reference`.
            levels = np.array([np.nextafter(levels[0], -np.inf), levels[0], np.inf])
            counts = np.array([0, row_count, 0])
        elif len(levels) > n_bins:
            bins = (2 * counts.cumsum() - counts) * n_bins // (2 * row_count)
            last_indices = np.flatnonzero(np.diff(bins, append=n_bins))
            levels, counts = levels[last_indices], np.diff(counts.cumsum()[last_indices], prepend=0)
        merged_pairs = counts @ counts - tied_pairs
        encoder.merged_pair_fractions[feature] = merged_pairs / max(row_count**2 - row_count, 1)
        encoder.edges.append(levels[:-1])
        encoder.outputs.append(
            _compute_mid_ranks(counts) if as_ranks else np.arange(len(levels), dtype=np.uint32)
        )
    return encoder


@dataclass(frozen=True)
class GaussianEncoder:
    """A Nyström map for each feature, centered on the reference. Unused components are 0."""

    bandwidths: np.ndarray
    landmarks: np.ndarray
    """Features by landmarks, in units of the bandwidths."""
    whitening: np.ndarray
    means: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map samples by features to an array of features by components by samples."""
        exponents = (values / self.bandwidths).T[:, None] - self.landmarks[..., None]
        exponents *= exponents
        exponents *= -0.5
        components = self.whitening @ np.exp(exponents, out=exponents)
        components -= self.means[..., None]
        return components


def fit_gaussian_encoder(reference: np.ndarray, class_count: int = 0) -> GaussianEncoder:
    """Fit maps with median bandwidths, or the delta kernel's map for `class_count` class codes.

    NaN is ignored.
    """
    is_missing = np.isnan(reference)
    row_counts = np.maximum(len(reference) - is_missing.sum(axis=0), 1)
    if class_count:
        bandwidths = np.array([CLASS_CODE_BANDWIDTH])
        candidates = np.arange(class_count, dtype=float)[:, None]
    else:
        bandwidths, candidates = _choose_bandwidths_and_candidates(reference, row_counts)
    max_rank = class_count or MAX_LANDMARKS
    landmarks, whitening = _compute_pivoted_cholesky((candidates / bandwidths).T, max_rank)
    encoder = GaussianEncoder(bandwidths, landmarks, whitening, np.zeros_like(landmarks))
    # The components of an infinite value are 0.
    values = np.where(is_missing, np.inf, reference)
    batches = np.array_split(values, len(values) * landmarks.size // MAX_BATCH_VALUES + 1)
    sums = np.sum([encoder(batch).sum(axis=2) for batch in batches], axis=0)
    return replace(encoder, means=sums / row_counts[:, None])


def _choose_bandwidths_and_candidates(
    reference: np.ndarray, row_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the median distances, and evenly spaced order statistics as rows by features."""
    ordered, medians = np.nan_to_num(np.sort(reference, axis=0), copy=False), []
    for column, row_count in zip(ordered.T, row_counts, strict=True):
        count = min(row_count, MAX_QUANTILES)
        quantiles = column[(2 * np.arange(count) + 1) * row_count // (2 * count)]
        medians.append(compute_median_distance(quantiles[:, None]))
    indices = np.linspace(0, row_counts - 1, min(len(reference), MAX_QUANTILES)).astype(np.intp)
    candidates = np.take_along_axis(ordered, indices, axis=0)
    ranges = np.where(candidates[-1] > candidates[0], candidates[-1] - candidates[0], 1)
    return np.where(np.array(medians) > 0, medians, ranges), candidates


def _compute_pivoted_cholesky(points: np.ndarray, max_rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return landmarks and whitening matrices for each row of `points`.

    The pivots are quasi-random draws in proportion to the residual diagonal.
    """
    (feature_count, point_count), features = points.shape, np.arange(len(points))
    factor = np.zeros((feature_count, max_rank, point_count))
    residual = np.ones((feature_count, point_count))
    landmarks = np.zeros((feature_count, max_rank))
    whitening = np.zeros((feature_count, max_rank, max_rank))
    rank = 0
    while rank < max_rank and (is_active := residual.mean(axis=1) > KERNEL_TOLERANCE).any():
        cumulative, quantile = residual.cumsum(axis=1), (0.5 + rank * INVERSE_GOLDEN_RATIO) % 1
        pivots = (cumulative > quantile * cumulative[:, -1:]).argmax(axis=1)
        landmarks[:, rank] = points[features, pivots]
        pivot_rows = factor[features, :rank, pivots][:, None]
        scale = (is_active / np.sqrt(np.where(is_active, residual[features, pivots], 1)))[:, None]
        column = np.exp(-0.5 * (points - landmarks[:, rank, None]) ** 2)
        factor[:, rank] = scale * (column - (pivot_rows @ factor[:, :rank])[:, 0])
        unit_vector = np.eye(max_rank)[rank]
        whitening[:, rank] = scale * (unit_vector - (pivot_rows @ whitening[:, :rank])[:, 0])
        residual -= factor[:, rank] ** 2
        residual[residual < KERNEL_TOLERANCE / 100] = 0
        rank += 1
    return landmarks[:, :rank], whitening[:, :rank, :rank]
