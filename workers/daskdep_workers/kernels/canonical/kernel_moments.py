"""The joint moments of the Nyström features of several views."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from daskdep_workers.kernels.gram import GramMatrix
from daskdep_workers.kernels.moments import Moments
from daskdep_workers.kernels.nystrom import NystromMap

TILE_ROWS = 3072
MAX_DEFERRED_WHITENING_NORM = 300
"""Whitening the sums instead of each row amplifies rounding errors by the squared norm."""


def compute_kernel_moments(maps: Sequence[NystromMap], views: Sequence[np.ndarray]) -> Moments:
    """Return mergeable moments, which `finish_whitening` turns into those of the features."""
    slices = _make_view_slices(maps)
    row_count, feature_count = len(views[0]), slices[-1].stop
    grams = [
        GramMatrix(nystrom.kernel, nystrom.landmarks, view)
        for nystrom, view in zip(maps, views, strict=True)
    ]
    # The buffer is features by samples, so that each view's part of it is contiguous.
    buffer, shift = np.ones((feature_count + 1, min(row_count, TILE_ROWS))), np.zeros(feature_count)
    products = np.zeros((feature_count + 1, feature_count + 1))
    for start in range(0, row_count, TILE_ROWS):
        rows, tile = slice(start, start + TILE_ROWS), buffer[:, : row_count - start]
        for nystrom, gram, features in zip(maps, grams, slices, strict=True):
            gram.compute_tile(columns=rows, out=tile[features])
            if not _can_defer_whitening(nystrom):
                tile[features] = nystrom.whitening.T @ tile[features]
        shift = shift if start else tile[:-1].mean(axis=1)
        tile[:-1] -= shift[:, None]
        products += tile @ tile.T
    offset = products[-1, :-1] / max(row_count, 1)
    scatter = products[:-1, :-1] - np.outer(offset, row_count * offset)
    return Moments(row_count, shift, offset, scatter)


def finish_whitening(maps: Sequence[NystromMap], moments: Moments) -> Moments:
    """Apply the whitening that `compute_kernel_moments` deferred to the merged moments."""
    mean, scatter, slices = moments.mean.copy(), moments.scatter.copy(), _make_view_slices(maps)
    for nystrom, span in zip(maps, slices, strict=True):
        if _can_defer_whitening(nystrom):  # On the lower triangle, which is mirrored below.
            mean[span] = mean[span] @ nystrom.whitening
            scatter[span, : span.stop] = nystrom.whitening.T @ scatter[span, : span.stop]
            scatter[span.start :, span] = scatter[span.start :, span] @ nystrom.whitening
    for span in slices:
        scatter[span, span.stop :] = scatter[span.stop :, span].T
    return Moments(moments.n_samples, np.zeros(len(mean)), mean, scatter)


def _can_defer_whitening(nystrom: NystromMap) -> bool:
    return bool(np.linalg.norm(nystrom.whitening) < MAX_DEFERRED_WHITENING_NORM)


def _make_view_slices(maps: Sequence[NystromMap]) -> list[slice]:
    return [slice(*span) for span in pairwise([0, *accumulate(nystrom.rank for nystrom in maps)])]
