"""The passes of kernel CCA: the moments of the Nyström features, and the scores."""

from collections.abc import Iterator, Mapping
from functools import partial, reduce

import numpy as np

from daskdep.methods.canonical._folds import Folds, MomentFolds, RowFolds
from daskdep.methods.canonical._scores import SampleArray
from daskdep.methods.canonical._solver import CcaSolver
from daskdep.stats.folds import N_FOLDS, FoldAssigner, make_row_fold_assigner
from daskdep.stats.kernel_approximation import (
    get_subsample,
)
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput
from daskdep_workers.kernels.canonical.kernel_moments import (
    compute_kernel_moments,
    finish_whitening,
)
from daskdep_workers.kernels.canonical.sparse_views import LandmarkEmbedding
from daskdep_workers.kernels.canonical.weighted import FoldMoments, merge_fold_moments
from daskdep_workers.kernels.nystrom import NystromMap
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.patterns import map_tasks

MAX_SPARSE_BATCH_ROWS = 4096
MIN_BLOCK_COUNT = 8
MAX_BLOCK_ROWS = 12_500
"""Fewer than `MIN_BLOCK_COUNT` blocks are subdivided to this size, for parallelism."""


def build_feature_solver(
    inputs: AlignedViews, data: BlockDataset, maps: Mapping[str, NystromMap]
) -> CcaSolver:
    """Use the Nyström features of all rows if they are few, and else each fold's moments."""
    assign_folds, rows = make_row_fold_assigner(data, inputs, N_FOLDS), get_subsample(data)
    features = [nystrom.compute_features(rows[name]) for name, nystrom in maps.items()]
    subsample = RowFolds.from_block(RowBlock(rows.indices, {}), features, assign_folds(rows))
    folds: Folds = subsample
    if len(rows) < data.n_samples or data.n_samples > 4 * sum(subsample.feature_counts):
        subdivided = data if len(data.blocks) >= MIN_BLOCK_COUNT else data.persist(MAX_BLOCK_ROWS)
        summarize = partial(_summarize_block, maps, assign_folds)
        moments, sizes = subdivided.reduce(summarize, merge_fold_moments, name="kernel_moments")
        moments = [finish_whitening(list(maps.values()), fold) for fold in moments]
        folds = MomentFolds(moments, sizes, subsample.feature_counts, subsample.options)
    return CcaSolver(inputs, data, folds, subsample, rows, [None, None])


def _summarize_block(
    maps: Mapping[str, NystromMap], assign_folds: FoldAssigner, rows: RowBlock
) -> FoldMoments:
    embeddings, summaries = {name: LandmarkEmbedding(own) for name, own in maps.items()}, []
    for batch in _iter_batches(rows):
        folds = assign_folds(batch)
        embedded = [embedding.embed_rows(batch[name]) for name, embedding in embeddings.items()]
        nystroms, views = zip(*embedded, strict=True)
        moments = [
            compute_kernel_moments(nystroms, [view[folds == fold] for view in views])
            for fold in range(N_FOLDS)
        ]
        summaries.append(FoldMoments(moments, np.bincount(folds, minlength=N_FOLDS)))
    return reduce(merge_fold_moments, summaries)


def _iter_batches(rows: RowBlock) -> Iterator[RowBlock]:
    """Split a block with a sparse view, whose dense coordinates may be much larger than it."""
    if all(isinstance(view, np.ndarray) for view in rows.values.values()):
        return iter([rows])
    return map(rows.take, iter_slices(len(rows), MAX_SPARSE_BATCH_ROWS))


def compute_kernel_scores(
    data: BlockDataset, name: str, nystrom: NystromMap, coefficients: np.ndarray, offset: np.ndarray
) -> SampleArray:
    function = partial(_compute_block_scores, name, nystrom, coefficients, offset)
    data = data.select_views(name)
    if data.is_lazy or data.missing_value_filter:
        return data.map_rows(function, {"scores": RowOutput(offset.shape)}, name="scores")["scores"]
    # A narrow view in memory is a single block, which would use only one core.
    blocks = data.persist(MAX_BLOCK_ROWS).blocks
    results = map_tasks(function, blocks, name="scores", checkpoint=False)
    return np.concatenate([result["scores"] for result in results])


def _compute_block_scores(
    name: str, nystrom: NystromMap, coefficients: np.ndarray, offset: np.ndarray, rows: RowBlock
) -> dict[str, np.ndarray]:
    embedding = LandmarkEmbedding(nystrom)
    embedded = (embedding.embed_rows(batch[name]) for batch in _iter_batches(rows))
    scores = [own.make_gram(points).multiply(coefficients) for own, points in embedded]
    return {"scores": np.concatenate(scores) - offset}
