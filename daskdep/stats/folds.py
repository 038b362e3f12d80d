"""Cross-validation folds, and the side inputs: covariates, sample weights and groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations, pairwise

import numpy as np

from daskdep.errors import InputError
from daskdep.views import AlignedViews, BlockDataset, RowBlock, ViewSpec
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.seeding import make_generator

COVARIATES = "covariates"
SAMPLE_WEIGHTS = "sample_weights"
GROUPS = "groups"
GROUPS_INPUT = ViewSpec(GROUPS, kind="labels", is_optional=True, is_keyword_only=True)
AUXILIARY_INPUTS = (
    ViewSpec(COVARIATES, is_optional=True, is_keyword_only=True, allows_class_columns=True),
    ViewSpec(SAMPLE_WEIGHTS, is_optional=True, is_keyword_only=True, is_standardized=False),
    GROUPS_INPUT,
)

N_FOLDS = 5
MIN_VALIDATED_ROWS = 10
"""Held-out estimates from fewer rows are reported as NaN."""

type FoldAssigner = Callable[[RowBlock], np.ndarray]
"""Returns the fold index of each row of a block."""
type Split = tuple[int, ...]
"""The sorted indices of the folds that one fit holds out."""


def list_main_views(names: Iterable[str]) -> list[str]:
    """Return the names of the views that are not side inputs."""
    return [name for name in names if name not in (COVARIATES, SAMPLE_WEIGHTS, GROUPS)]


def list_views_with_covariates(data: BlockDataset) -> list[str]:
    """Return the names of the main views, followed by the covariates if there are any."""
    return [*list_main_views(data.views), *data.views.keys() & {COVARIATES}]


def has_independent_rows(inputs: AlignedViews) -> bool:
    """Return whether the rows are independent and equally weighted, as classical tests assume."""
    return not (inputs.is_time_series or SAMPLE_WEIGHTS in inputs.views or GROUPS in inputs.views)


def get_covariates(rows: RowBlock) -> np.ndarray:
    """Return the covariates of a block, with zero columns if there are none."""
    return rows.values.get(COVARIATES, np.empty((len(rows), 0)))


def get_sample_weights(rows: RowBlock) -> np.ndarray:
    """Return the validated sample weights of a block; ones by default."""
    if SAMPLE_WEIGHTS not in rows.values:
        return np.ones(len(rows))
    weights = rows[SAMPLE_WEIGHTS]
    if weights.shape[1] != 1 or (weights < 0).any():
        raise InputError("sample_weights must be a single column of non-negative numbers.")
    return weights[:, 0]


def make_row_fold_assigner(
    data: BlockDataset, inputs: AlignedViews, n_folds: int, *, run_length: int = 1
) -> FoldAssigner:
    """Return folds of whole groups, else contiguous folds for a time series, else random folds.

    Random folds keep `run_length` consecutive rows together, so that a block spans few folds.
    """
    if GROUPS in data.views:
        codes = inputs.views[GROUPS].source.array[:, 0]
        outermost = get_outermost_groups(data)
        sizes = np.bincount(
            outermost[codes[codes >= 0].astype(np.int64)], minlength=outermost.max() + 1
        )
        return partial(
            _assign_by_group, assign_groups(sizes, n_folds, data.options.seed)[outermost]
        )
    run_length = 1 if data.is_time_series else run_length
    return partial(_assign_by_index, data.make_fold_assigner(n_folds), run_length)


def get_outermost_groups(data: BlockDataset) -> np.ndarray:
    """Return for each group the code of its outermost ancestor, or its own if it is not nested."""
    groups = data.views[GROUPS]
    assert groups.classes is not None
    if groups.class_hierarchy is None or not groups.class_hierarchy.size:
        return np.arange(len(groups.classes))
    return groups.class_hierarchy[:, 0]


def assign_groups(group_sizes: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Return each group's fold. Serpentine order by decreasing size balances the fold sizes."""
    shuffled = make_generator(seed, "groups").permutation(len(group_sizes))
    size_ranks = np.argsort(shuffled[np.argsort(-group_sizes[shuffled], kind="stable")])
    phases = size_ranks % (2 * n_folds)
    return np.minimum(phases, 2 * n_folds - 1 - phases)


def _assign_by_group(group_folds: np.ndarray, rows: RowBlock) -> np.ndarray:
    return group_folds[rows[GROUPS]]


def _assign_by_index(
    assign_indices: Callable[[np.ndarray], np.ndarray], run_length: int, rows: RowBlock
) -> np.ndarray:
    return assign_indices(rows.indices // run_length)


def select_fold_blocks(
    data: BlockDataset, assign_folds: FoldAssigner, folds: range
) -> BlockCollection[RowBlock]:
    """Return the blocks that may contain rows of `folds`, without reading any."""
    if GROUPS in data.views:
        return data.blocks
    return data.blocks.select_blocks(
        index
        for index, span in enumerate(pairwise(data.partition.block_offsets))
        if np.isin(assign_folds(RowBlock(np.arange(*span), {})), folds).any()
    )


def list_splits(validation_folds: Sequence[int], *, is_nested: bool) -> list[Split]:
    """Return each fold, and for nested cross-validation each pair of folds.

    The fit without a pair serves twice, with either fold as the outer one.
    """
    pairs = combinations(validation_folds, 2) if is_nested else ()
    return [*combinations(validation_folds, 1), *pairs]


def make_training_counts(split: Split, n_folds: int) -> np.ndarray:
    """Return the multiplicity of each fold in training: 0 if `split` holds it out, else 1."""
    counts = np.ones(n_folds, int)
    counts[list(split)] = 0
    return counts


def stack_inner_results(
    outer_split: Split,
    validation_folds: Sequence[int],
    results: Mapping[Split, Mapping[int, np.ndarray]],
) -> np.ndarray:
    """Stack the held-out results of a cross-validation that never uses the folds of `outer_split`.

    `results[split][fold]` is the result on `fold` of the fit that holds out `split`.
    """
    inner_folds = [fold for fold in validation_folds if fold not in outer_split]
    return np.array([results[tuple(sorted({*outer_split, fold}))][fold] for fold in inner_folds])
