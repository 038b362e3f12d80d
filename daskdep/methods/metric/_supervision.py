"""The labeled rows that supervise a method: a subsample in memory, and all of them in blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from daskdep.contract import Output
from daskdep.errors import InputError
from daskdep.methods.metric._classes import ClassEncoder, has_label, validate_target
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.folds import COVARIATES, GROUPS
from daskdep.stats.kernel_approximation import get_subsample
from daskdep.stats.resampling import ResamplingScheme
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep.views import AlignedViews, BlockDataset, RowBlock, ViewSpec
from daskdep.views.precision import exceeds_rounding
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.collection import BlockCollection
from daskdep_workers.execution import identity
from daskdep_workers.kernels.metric.class_mixture import LabeledRows
from daskdep_workers.kernels.pca import PrincipalAxes, compute_principal_axes
from daskdep_workers.kernels.seeding import draw_row_uniforms, make_generator

TARGET_SPEC = ViewSpec("y", kind="target", allows_missing_samples=True, is_standardized=False)
SUPERVISED_INPUTS = (ViewSpec("x"), TARGET_SPEC, *DESIGN_INPUTS)
OPTIONALLY_SUPERVISED_INPUTS = (
    ViewSpec("x"),
    replace(TARGET_SPEC, is_optional=True),
    *DESIGN_INPUTS,
)
SUPERVISION_OUTPUTS = {
    "y/bin_edges": Output(("bin_edge",), "Edges of the quantile bins of a numeric y", optional=True)
}

MIN_SUBSAMPLE_ROWS = 2000
MAX_SUBSAMPLE_ROWS = 10_000
MAX_SUBSAMPLE_VALUES = 4_000_000
MAX_BLOCK_ROWS = 100_000
FOLD_COUNT = 5
NEGLIGIBLE_GAIN = 0.005
"""A difference in mean log-likelihood, as a fraction of the entropy of y."""
MAX_PRECONDITIONED_AXES = 30
MAX_WHITENED_AXES = 200
MIN_ROWS_PER_WHITENED_AXIS = 4
WHITENING_THRESHOLD = 0.03
"""Whitening is tried if a principal axis has at most this fraction of the mean variance."""
RANK_TOLERANCE = 1e-9
"""A principal axis with at most this fraction of the mean variance is in the null space."""

type RowTransform = Callable[[np.ndarray], np.ndarray]


def choose_subsample_size(inputs: AlignedViews, max_rows: int = MAX_SUBSAMPLE_ROWS) -> int:
    """Return the number of rows to hold in memory for initialization and model selection."""
    affordable_rows = MAX_SUBSAMPLE_VALUES // inputs.feature_counts["x"]
    return min(max_rows, max(affordable_rows, MIN_SUBSAMPLE_ROWS))


def quantize_rows(x: np.ndarray) -> np.ndarray:
    """Round each feature to 24 bits relative to its root mean square.

    Chunking changes the last bits of the means, and hundreds of iterations on a non-convex loss
    would amplify the difference. The rounded rows are the same for any chunking.
    """
    resolution = np.ldexp(1.0, np.frexp(0.7 * np.sqrt(np.mean(x**2, axis=0)))[1] - 24)
    return np.round(x / resolution) * resolution


@dataclass(frozen=True)
class PartialWhitener:
    """A symmetric linear map that gives `axes` unit variance and scales the rest like the last."""

    axes: PrincipalAxes

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        directions, factors = self.axes.directions, self.axes.variances**-0.5
        return factors[-1] * rows + (rows @ directions * (factors - factors[-1])) @ directions.T


class NormalizationStatistics(NamedTuple):
    """The statistics that make a fit invariant to the scale of x and to the class balance."""

    class_count: int
    entropy: float
    """Of y, in nats."""
    std: float
    """The square root of the features' mean variance."""
    axes: PrincipalAxes

    @property
    def feature_count(self) -> int:
        return len(self.axes.directions)

    def precondition(self, gradients: np.ndarray) -> np.ndarray:
        """Shrink each row of `gradients` along the principal axes with above-average variance."""
        return self.axes.precondition(gradients, self.std**2)


@dataclass(frozen=True)
class SupervisedData:
    """A dataset with its class codes, and a labeled subsample for model selection."""

    data: BlockDataset
    subsample: LabeledRows
    folds: np.ndarray
    """The fold index of each row of `subsample`."""
    encoder: ClassEncoder
    class_counts: np.ndarray
    """Over all rows."""
    covariates: np.ndarray | None = None
    """Of the rows of `subsample`."""
    whiten: RowTransform = identity
    """Maps rows of `data` to the fit's coordinates and, being symmetric, coefficients back."""

    @property
    def seed(self) -> int:
        return self.data.options.seed

    @property
    def observed_class_count(self) -> int:
        return int(np.count_nonzero(self.class_counts))

    @property
    def labeled_count(self) -> int:
        return int(self.class_counts.sum())

    @property
    def is_subsampled(self) -> bool:
        """Whether some labeled rows are not in `subsample`."""
        return len(self.subsample) < self.labeled_count

    @cached_property
    def scales(self) -> NormalizationStatistics:
        x = self.subsample.x
        axes = compute_principal_axes(x, MAX_PRECONDITIONED_AXES, make_generator(self.seed, "axes"))
        frequencies = self.class_counts[self.class_counts > 0] / self.labeled_count
        entropy, std = -frequencies @ np.log(frequencies), np.sqrt(x.var(axis=0).mean())
        return NormalizationStatistics(self.encoder.class_count, float(entropy), float(std), axes)

    @property
    def subsample_blocks(self) -> BlockCollection[LabeledRows]:
        return BlockCollection.from_block(self.subsample)

    @cached_property
    def labeled_blocks(self) -> BlockCollection[LabeledRows]:
        """All labeled rows, persisted for repeated passes."""
        if not self.is_subsampled:
            return self.subsample_blocks
        select = partial(_select_labeled_rows, self.encoder, self.whiten)
        return self.data.persist(MAX_BLOCK_ROWS).blocks.map(select)

    def make_whitened(self) -> SupervisedData | None:
        """Return the data in whitened coordinates, or None if no axis has a very low variance."""
        x, mean_variance = self.subsample.x, self.scales.std**2
        axis_count = min(MAX_WHITENED_AXES, len(x) // MIN_ROWS_PER_WHITENED_AXIS)
        rng = make_generator(self.seed, "whitening")
        directions, variances = compute_principal_axes(x, axis_count, rng)
        rank = np.count_nonzero(variances > RANK_TOLERANCE * mean_variance)
        basis = directions[:, :rank] / np.sqrt(variances[:rank])
        rank = exceeds_rounding(basis, self.data.views["x"].rounding_variances, len(x)).sum()
        if variances[rank - 1] > WHITENING_THRESHOLD * mean_variance:
            return None
        whiten = PartialWhitener(PrincipalAxes(directions[:, :rank], variances[:rank]))
        subsample = LabeledRows(quantize_rows(whiten(x)), self.subsample.codes)
        return replace(self, subsample=subsample, whiten=whiten)

    def make_validation_masks(self, min_rows: int) -> list[np.ndarray]:
        """Return masks of as many folds of `subsample` as it takes to total about `min_rows`.

        With groups all folds are used, because one fold may hold a single group.
        """
        fold_count = -(-min_rows * FOLD_COUNT // len(self.subsample))
        fold_count = FOLD_COUNT if GROUPS in self.data.views else fold_count
        return [self.folds == fold for fold in np.unique(self.folds)[:fold_count]]

    def compute_gains(self, masks: list[np.ndarray], log_likelihoods: np.ndarray) -> np.ndarray:
        """Subtract the log class frequencies from the log-likelihoods of the rows in `masks`."""
        codes = np.concatenate([self.subsample.codes[mask] for mask in masks])
        return log_likelihoods - np.log(self.class_counts[codes] / self.labeled_count)

    def to_outputs(self) -> dict[str, object]:
        """A supervised result always has the outlier bounds of x, which may be infinite."""
        outputs: dict[str, object] = {"y/bin_edges": self.encoder.bin_edges}
        if (view := self.data.views["x"]).outlier_bounds is None:
            upper = np.full(view.feature_count, np.inf)
            outputs |= {"x/fence_lower": -upper, "x/fence_upper": upper}
        return outputs

    def make_coords(self) -> dict[str, object]:
        classes, class_count = self.data.views["y"].classes, self.encoder.class_count
        return {"y/class": np.arange(class_count) if classes is None else classes.to_numpy()}

    def make_notes(self, heldout_information: float | None) -> list[str]:
        notes = []
        if self.encoder.bin_edges is not None:
            notes.append(f"y: discretized into {self.encoder.class_count} quantile bins.")
        if unlabeled_count := self.data.n_samples - self.labeled_count:
            notes.append(
                f"y: missing for {unlabeled_count:,} samples, which are excluded from the "
                "supervised fit."
            )
        min_information = NEGLIGIBLE_GAIN * self.scales.entropy
        if heldout_information is not None and heldout_information <= min_information:
            baseline = "class frequencies" if self.covariates is None else "covariates"
            notes.append(
                f"The fit predicts y no better than the {baseline} on held-out samples "
                f"(gain {heldout_information:.2g} nats), so the supervision is uninformative."
            )
        return notes


def load_supervised_data(
    inputs: AlignedViews, n_bins: int | None, min_subsample_rows: int = 0
) -> SupervisedData:
    """Scan the inputs, encode y, and load a labeled subsample.

    `data.subsample` of the result has at least `min_subsample_rows` rows, labeled or not.
    """
    validate_target(inputs, n_bins)
    size = choose_subsample_size(inputs)
    data = inputs.scan(subsample=max(size, min_subsample_rows))
    rows = get_subsample(data)
    is_complete = len(rows) == data.n_samples

    draw = partial(draw_labeled_rows, size, data.options.seed)
    labeled = draw(rows)
    if not is_complete and len(labeled) < size:
        labeled = data.reduce(draw, partial(merge_draws, draw), name="labeled_subsample")

    if (classes := data.views["y"].classes) is None:
        encoder = ClassEncoder.from_quantiles(labeled["y"][:, 0], n_bins)
    else:
        encoder = ClassEncoder(len(classes))
    if is_complete:
        class_counts = encoder.count_classes(rows)
    else:
        class_counts = data.select_views("y").reduce(encoder.count_classes, name="classes")
    codes = encoder.encode_rows(labeled)
    _validate_labeled_rows(labeled["x"], class_counts)

    subsample = LabeledRows(quantize_rows(labeled["x"]), codes)
    design = SubsampleDesign.from_rows(ResamplingScheme.from_dataset(data), labeled)
    folds, covariates = design.assign_folds(FOLD_COUNT), labeled.values.get(COVARIATES)
    return SupervisedData(data, subsample, folds, encoder, class_counts, covariates)


def select_x(data: BlockDataset) -> BlockDataset:
    """Return the only view that `transform` uses."""
    if "x" not in data.views:
        raise InputError(f"transform requires new rows of x; got only {', '.join(data.views)}.")
    return data.select_views("x")


def draw_labeled_rows(size: int, seed: int, rows: RowBlock) -> RowBlock:
    """Select the `size` labeled rows with the lowest seeded random keys, a mergeable subsample."""
    labeled = np.flatnonzero(has_label(rows))
    keys = draw_row_uniforms(rows.indices[labeled], seed, "labelled_sample")
    return rows.take(np.sort(labeled[np.argsort(keys)[:size]]))


def merge_draws(
    draw: Callable[[RowBlock], RowBlock], first: RowBlock, second: RowBlock
) -> RowBlock:
    return draw(concatenate_blocks([first, second]))


def _select_labeled_rows(
    encoder: ClassEncoder, whiten: RowTransform, rows: RowBlock
) -> LabeledRows:
    codes = encoder.encode_rows(rows)
    selection = slice(None) if codes.min(initial=0) >= 0 else codes >= 0
    return LabeledRows(whiten(rows["x"][selection]), codes[selection])


def _validate_labeled_rows(x: np.ndarray, class_counts: np.ndarray) -> None:
    if (class_count := np.count_nonzero(class_counts)) < 2:
        raise InputError(f"y must have at least 2 classes; got {class_count}.")
    if len(x) < FOLD_COUNT:
        raise InputError(f"At least {FOLD_COUNT} labeled samples are required; got {len(x)}.")
    if (x == x[0]).all():
        raise InputError(f"x is constant among the {len(x):,} labeled samples.")
