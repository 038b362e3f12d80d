"""The subsample on which clusters are searched, and the whitening under which they are fitted."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from daskdep.contract import MemoryEstimate
from daskdep.errors import InputError
from daskdep.stats.design_inputs import get_main_feature_counts, select_main_views
from daskdep.stats.linear import compute_signs, compute_whitening
from daskdep.stats.permutation_threshold import SharedComponentTest
from daskdep.stats.resampling import ResamplingScheme
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.precision import exceeds_rounding
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.clustering.view_mixture import AugmentedViews
from daskdep_workers.kernels.gaussian_mixture import add_intercept
from daskdep_workers.kernels.memberships import iter_row_batches
from daskdep_workers.kernels.pca import compute_principal_axes
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import add_summaries

type AugmentedBlocks = BlockCollection[Iterable[AugmentedViews]]
"""Blocks of whitened rows. Each block yields cache-sized batches."""

MIN_SUBSAMPLE_ROWS = 500
MAX_SUBSAMPLE_ROWS = 10_000
MAX_SUBSAMPLE_VALUES = 2**23
"""64 MiB of float64."""
MAX_FULL_COVARIANCE_FEATURES = 256
MIN_ROWS_PER_FEATURE = 5
"""A view with fewer subsample rows per feature is reduced to principal components."""
MAX_AUTO_PCS = 64
MAX_CLUSTERS = 500
MAX_AUTO_CLUSTERS = 30
"""The default upper bound when `n_clusters` is selected automatically."""
MAX_BLOCK_ROWS = 2**16
BATCH_VALUES_PER_ROW = 32
"""Gives batches of 2,048 rows, which amortize the call overhead and still fit in the cache."""


class ViewWhitening(NamedTuple):
    """`rows @ basis` is whitened, and `whitened @ loadings.T` maps back to the features."""

    basis: np.ndarray
    loadings: np.ndarray


@dataclass(frozen=True)
class Subsample:
    """Rows in memory, both as preprocessed and as whitened views."""

    rows: RowBlock
    augmented_views: list[np.ndarray]
    """For each view, a column of ones followed by the whitened coordinates."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def preprocessed_views(self) -> list[np.ndarray]:
        return list(self.rows.values.values())

    @property
    def whitened_views(self) -> list[np.ndarray]:
        return [augmented[:, 1:] for augmented in self.augmented_views]

    @property
    def augmented_blocks(self) -> AugmentedBlocks:
        batches = [
            [augmented[rows] for augmented in self.augmented_views]
            for rows in split_batches(len(self))
        ]
        return BlockCollection.from_block(batches)

    def take(self, selection: np.ndarray) -> Subsample:
        return Subsample(
            self.rows.take(selection), [augmented[selection] for augmented in self.augmented_views]
        )


@dataclass(frozen=True)
class PreparedViews:
    """The scanned data, the whitening of each view, and the subsample."""

    data: BlockDataset
    whitenings: dict[str, ViewWhitening]
    subsample: Subsample
    notes: list[str]
    design: SubsampleDesign
    data_with_design_inputs: BlockDataset
    """For the result only."""

    @cached_property
    def bases(self) -> dict[str, np.ndarray]:
        return {name: whitening.basis for name, whitening in self.whitenings.items()}

    @property
    def needs_full_passes(self) -> bool:
        """Whether the fit to the subsample is followed by passes over all blocks."""
        return len(self.subsample) < self.data.n_samples

    def persist_augmented_blocks(
        self, excluded_indices: np.ndarray | None = None
    ) -> AugmentedBlocks:
        """Return the whitened rows of all samples other than `excluded_indices`."""
        blocks = self.data.persist(MAX_BLOCK_ROWS).blocks
        return blocks.map(partial(_AugmentedBatches, self.bases, excluded_indices))

    def run_conditional_test(self, max_clusters: int) -> SharedComponentTest | None:
        """Test the dependence beyond the design; None for independent rows without covariates."""
        if not self.design.is_conditional:
            return None
        views = [  # Rotations of the features, so that the principal axes keep their order.
            whitened @ np.linalg.qr(whitening.loadings, mode="r").T
            for whitened, whitening in zip(
                self.subsample.whitened_views, self.whitenings.values(), strict=True
            )
        ]
        return self.design.count_shared_functions(views, max_clusters)

    def check_cluster_counts(self, **counts: int) -> None:
        """Raise `InputError` if a count, given by parameter name, is too large."""
        check_max_count(min(len(self.subsample), MAX_CLUSTERS), **counts)


@dataclass(frozen=True)
class _AugmentedBatches:
    """Whitens a block one batch at a time, so that each batch is used while it is in the cache."""

    bases: dict[str, np.ndarray]
    excluded_indices: np.ndarray | None
    rows: RowBlock

    def __iter__(self) -> Iterator[AugmentedViews]:
        rows = self.rows
        if self.excluded_indices is not None:
            rows = rows.take(~np.isin(rows.indices, self.excluded_indices, kind="table"))
        return (whiten_rows(self.bases, rows.take(batch)) for batch in split_batches(len(rows)))


def split_batches(row_count: int) -> list[slice]:
    """Return at least one slice, so that a sum over zero rows has the correct shape."""
    return list(iter_row_batches(row_count, BATCH_VALUES_PER_ROW)) or [slice(0)]


def whiten_rows(bases: Mapping[str, np.ndarray], rows: RowBlock) -> list[np.ndarray]:
    """Return for each view a column of ones followed by the whitened coordinates."""
    return [add_intercept(rows[name] @ basis) for name, basis in bases.items()]


def sum_over_batches[S](blocks: AugmentedBlocks, summarize: Callable[[AugmentedViews], S]) -> S:
    """Make one pass, and add the summaries of all batches."""
    return blocks.reduce(partial(_summarize_block, summarize), name="expectation")


def _summarize_block[S](
    summarize: Callable[[AugmentedViews], S], batches: Iterable[AugmentedViews]
) -> S:
    return reduce(add_summaries, map(summarize, batches))


def prepare_views(inputs: AlignedViews, n_pcs: Mapping[str, int] | None = None) -> PreparedViews:
    """Scan the views and fit each view's whitening on the subsample."""
    scanned = inputs.scan(subsample=_choose_subsample_size(inputs))
    scheme = ResamplingScheme.from_dataset(scanned)
    design = SubsampleDesign.from_rows(scheme, scanned.subsample or scanned.load_rows())
    data = select_main_views(scanned)
    rows, whitenings, notes = data.subsample or data.load_rows(), {}, []
    max_features = max(min(len(rows) // MIN_ROWS_PER_FEATURE, MAX_FULL_COVARIANCE_FEATURES), 2)
    for name, view in data.views.items():
        pc_count = (n_pcs or {}).get(name)
        if pc_count is None and view.feature_count > max_features:
            pc_count = max(min(len(rows) // (2 * MIN_ROWS_PER_FEATURE), MAX_AUTO_PCS), 2)
            notes.append(
                f"{name}: reduced {view.feature_count:,} features to {pc_count} principal "
                f"components, because {len(rows):,} samples support full covariances of at most "
                f"{max_features} features."
            )
        whitenings[name] = _fit_whitening(
            name, rows[name], pc_count, data.options.seed, view.rounding_variances
        )
    augmented = whiten_rows({name: whitening.basis for name, whitening in whitenings.items()}, rows)
    rows = RowBlock(rows.indices, {name: rows[name] for name in data.views})
    return PreparedViews(data, whitenings, Subsample(rows, augmented), notes, design, scanned)


def _choose_subsample_size(inputs: AlignedViews) -> int:
    row_limit = MAX_SUBSAMPLE_VALUES // sum(get_main_feature_counts(inputs).values())
    return min(max(row_limit, MIN_SUBSAMPLE_ROWS), MAX_SUBSAMPLE_ROWS, inputs.n_samples)


def _fit_whitening(
    name: str, x: np.ndarray, n_pcs: int | None, seed: int, rounding_variances: np.ndarray | None
) -> ViewWhitening:
    is_varying = np.ptp(x, axis=0) > 0
    if not is_varying.any():
        raise InputError(
            f"{name} cannot be clustered: every feature is constant in the subsample of "
            f"{len(x):,} samples."
        )
    centered = x - x.mean(axis=0)
    if n_pcs is None:
        varying = centered[:, is_varying]
        whitening = compute_whitening(varying.T @ varying / len(x), len(x))
        basis = np.eye(x.shape[1])[:, is_varying] @ whitening.basis
    else:
        directions, variances = compute_principal_axes(x, n_pcs, make_generator(seed, "axes"))
        is_nonzero = variances > 1e-12 * variances[0]
        basis = directions[:, is_nonzero] / np.sqrt(variances[is_nonzero])
    basis = basis[:, exceeds_rounding(basis, rounding_variances, len(x))]
    loadings = centered.T @ (centered @ basis) / len(x)
    signs = compute_signs(loadings)
    return ViewWhitening(basis * signs, loadings * signs)


def estimate_mixture_memory(
    inputs: AlignedViews, n_components: int, *, shares_covariance: bool = True
) -> MemoryEstimate:
    """Estimate the memory of a search on the subsample with `n_components` Gaussians per view."""
    row_count, feature_counts = (
        _choose_subsample_size(inputs),
        get_main_feature_counts(inputs).values(),
    )
    matrix_size = sum(min(count, MAX_FULL_COVARIANCE_FEATURES) ** 2 for count in feature_counts)
    covariance_size = (1 if shares_covariance else n_components) * matrix_size
    block_size = int(np.diff(inputs.block_offsets).max()) * n_components
    search_size = row_count * (3 * sum(feature_counts) + 6 * n_components) + 8 * covariance_size
    return MemoryEstimate(
        driver=8 * (search_size + 40 * covariance_size),
        task=8 * (search_size + block_size),
        advice="Use fewer features or clusters",
    )


def order_clusters_by_size(sizes: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the indices by decreasing size. Ties go to the lowest mean of the first feature."""
    return np.lexsort((centers[:, 0].round(6), -(sizes / sizes.sum()).round(7)))


def check_max_count(limit: int, **counts: int) -> None:
    """Raise `InputError` if a count, given by parameter name, exceeds `limit`."""
    for name, count in counts.items():
        if count > limit:
            raise InputError(f"{name} must be at most {limit:,} for this input; got {count:,}.")
