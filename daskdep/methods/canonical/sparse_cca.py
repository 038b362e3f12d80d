"""Sparse and non-negative CCA by penalized matrix decomposition (Klami 2008, section 3.2.1)."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Annotated, Literal, Protocol

import numpy as np
from pydantic import Field

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeInt,
    Output,
    PerView,
    PositiveFloat,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.contract.examples import make_correlated_views
from daskdep.errors import InputError
from daskdep.methods.canonical._cross_covariance import (
    FoldedRows,
    load_folded_rows,
    prefers_explicit_matrix,
)
from daskdep.methods.canonical._scores import (
    LINEAR_OUTPUTS,
    Projection,
    make_component_cap_notes,
    project_views,
)
from daskdep.methods.canonical._seasonality import is_dated_series, make_seasonality_notes
from daskdep.methods.canonical._significance import P_VALUE_OUTPUTS, choose_test_subsample_size
from daskdep.methods.canonical._sparse_decomposition import (
    ConstraintPair,
    StoppingRule,
    fit_sparse_components,
    stack_weights,
)
from daskdep.methods.canonical._sparse_inference import SparseInference
from daskdep.methods.canonical._sparse_outputs import make_sparse_outputs
from daskdep.methods.canonical._sparse_tuning import SparsityTuner, choose_fold_counts
from daskdep.methods.canonical._stability import DEFAULT_SUBSAMPLES, choose_subsample_fold_count
from daskdep.methods.canonical._step_down import TOO_FEW_SAMPLES
from daskdep.stats.design_inputs import DESIGN_INPUTS, select_main_views
from daskdep.stats.folds import COVARIATES, GROUPS, make_row_fold_assigner
from daskdep.stats.kernel_approximation import get_subsample
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.canonical.thresholding import SparsityConstraint

Auto = Literal["auto"]
FeatureCount = PerView[PositiveInt | Auto | None]
L1Bound = PerView[Annotated[float, Field(ge=1)] | Auto | None]

VIEW_NAMES = ("x", "y")
MAX_LEVELS = 36
SPARSE_ENTRY_BYTES = 16
TEST_SUBSAMPLE_COPIES = 6
"""The subsample, its residuals and their lags or halves."""

OUTPUTS = {
    **LINEAR_OUTPUTS,
    **P_VALUE_OUTPUTS,
    "converged": Output((), "Whether every pair reached the tolerance"),
    "{view}/selected": Output((FEATURES, "component"), "Whether the weight is non-zero", missing=0),
    "{view}/selection_frequency": Output(
        (FEATURES, "component"), "Fraction of the refits that select the feature and replicate"
    ),
}


class _MemoryParameters(Protocol):
    n_subsamples: int
    n_permutations: int | None


def _make_example(rng: np.random.Generator) -> Example:
    return Example(
        dict(zip(VIEW_NAMES, make_correlated_views(rng), strict=True)), {"n_components": 2}
    )


def _estimate_memory(inputs: AlignedViews, parameters: _MemoryParameters) -> MemoryEstimate:
    n_samples, (x_count, y_count) = inputs.n_samples, map(inputs.feature_counts.__getitem__, "xy")
    n_folds = _choose_fold_count(n_samples, parameters.n_subsamples)
    tested_count = min(
        choose_test_subsample_size(inputs, parameters.n_permutations or None), n_samples
    )
    test_bytes = 8 * TEST_SUBSAMPLE_COPIES * tested_count * (x_count + y_count)
    path_bytes = 8 * (x_count + y_count) * MAX_LEVELS * 12
    if prefers_explicit_matrix(n_samples, x_count, y_count, n_folds):
        total_bytes = 8 * x_count * y_count * (2 * n_folds + 2) + path_bytes
        return MemoryEstimate(total_bytes + test_bytes, total_bytes)
    data_bytes = sum(_estimate_view_bytes(inputs.keep_sparse(), name) for name in VIEW_NAMES)
    return MemoryEstimate(3 * data_bytes + path_bytes + test_bytes, 2 * data_bytes + path_bytes)


def _estimate_view_bytes(inputs: AlignedViews, name: str) -> int:
    source, value_count = inputs.views[name].source, inputs.n_samples * inputs.feature_counts[name]
    is_sparse = source.keeps_sparsity
    return int(
        SPARSE_ENTRY_BYTES * (source.density or 0) * value_count if is_sparse else 8 * value_count
    )


def _choose_fold_count(n_samples: int, n_subsamples: int) -> int:
    """The halves use the folds of the tuning if those are enough, which saves their products."""
    return max(choose_fold_counts(n_samples)[0], choose_subsample_fold_count(n_subsamples))


def _load_folds(data: BlockDataset, inputs: AlignedViews, n_folds: int) -> FoldedRows:
    return load_folded_rows(data, make_row_fold_assigner(data, inputs, n_folds), n_folds)


def _transform_views(fitted: FittedResult, data: BlockDataset) -> Fit:
    views = select_main_views(data)
    weights = {
        name: fitted[f"{name}/weights"] * view.scale[:, None] for name, view in views.views.items()
    }
    projections = {name: Projection(matrix, matrix[:, :0]) for name, matrix in weights.items()}
    return Fit(data, project_views(views, projections))


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform_views,
    transforms_sparse_rows=True,
)
def sparse_cca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt = 2,
    n_features: FeatureCount = None,
    l1_bound: L1Bound = None,
    nonnegative: PerView[bool] = False,
    n_subsamples: NonNegativeInt = DEFAULT_SUBSAMPLES,
    n_permutations: NonNegativeInt | None = None,
    scores: bool = True,
    max_iter: PositiveInt = 500,
    tol: PositiveFloat = 1e-6,
) -> Fit:
    """Sparse CCA: correlated projections that each use few features.

    Each pair of unit vectors maximizes uᵀCxy v under the constraints, as in the penalized matrix
    decomposition of Witten, Tibshirani and Hastie. Cxy is then deflated by that pair.

    Parameters
    ----------
    covariates
        Variables that the test and the selection frequencies condition on. The fit does not use
        them.
    groups
        Labels of dependent samples, which stay together in folds and subsamples. Dependence is
        tested within the groups and between their means.
    n_components
        The number of pairs.
    n_features
        The number of features in each component: one value, or one per view. "auto" is chosen by
        cross-validation for each view and component, and is the default without `l1_bound`.
    l1_bound
        Instead of `n_features`, a bound on the L1 norm of the unit vector of weights on the scaled
        features: from 1 to the square root of their number, or "auto".
    nonnegative
        Whether the weights must be non-negative: one value, or one per view.
    n_subsamples
        The number of refits, each on half of the samples, that give the selection frequencies.
        With 0 those are NaN.
    n_permutations
        The minimum number of permutations in the test, or 0 for none. By default 1023, or 255 above
        500 samples.
    scores
        Whether to return each sample's scores.
    max_iter
        The maximum number of alternations for each pair.
    tol
        A pair has converged when its unit vector changes by less than this norm.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> x, y = np.random.default_rng(0).normal(size=(2, 300, 40))
    >>> y[:, 7] += x[:, 3] + x[:, 4]
    >>> np.flatnonzero(daskdep.sparse_cca(x, y, n_components=1)["x/selected"])
    array([3, 4])
    """
    inputs = inputs.keep_sparse()
    subsample_size = choose_test_subsample_size(inputs, n_permutations or None)
    has_design = inputs.is_time_series or inputs.views.keys() & {COVARIATES, GROUPS}
    scanned = inputs.scan(subsample_size if has_design else 0)
    data = scanned.select_views(*(name for name in scanned.views if name != COVARIATES)).persist()
    grids, notes = _make_grids(data, n_features, l1_bound, nonnegative)
    feature_counts = [data.views[name].feature_count for name in VIEW_NAMES]
    component_count = min(n_components, *feature_counts, data.n_samples - 1)

    load_folds = cache(partial(_load_folds, data, inputs))
    tuner = SparsityTuner.from_folds(data, load_folds(choose_fold_counts(data.n_samples)[0]), grids)
    tuning = tuner.tune_components(component_count)
    fit, converged = fit_sparse_components(
        tuner.folds.pool_folds(np.ones(len(tuner.folds.sizes))),
        tuning.constraints,
        StoppingRule(max_iter, tol),
        data.options.seed,
        warm_starts=tuning.training_fits,
    )
    n_folds = _choose_fold_count(data.n_samples, n_subsamples)
    inference = SparseInference(scanned, load_folds, n_folds, subsample_size)
    frequencies = inference.compute_selection_frequencies(fit, tuning.constraints, n_subsamples)
    test = inference.run_test(grids, component_count, n_permutations)

    weights = dict(zip(VIEW_NAMES, stack_weights(fit), strict=True))
    has_fixed_signs = any(grid.nonnegative for grid in grids)
    outputs = make_sparse_outputs(data, weights, scores=scores, has_fixed_signs=has_fixed_signs)
    outputs["heldout_correlation"] = tuning.compute_heldout_correlation(fit)
    outputs |= {"converged": converged, "p_value": test.p_values}
    for name, frequency in zip(VIEW_NAMES, frequencies, strict=True):
        outputs |= {
            f"{name}/selected": weights[name] != 0,
            f"{name}/selection_frequency": frequency,
        }
    chosen = {"n_components": component_count} | _collect_chosen_levels(tuning.constraints)
    notes += make_component_cap_notes(n_components, component_count, VIEW_NAMES, feature_counts)
    if np.isnan(frequencies[0]).all():
        reason = TOO_FEW_SAMPLES if n_subsamples else "n_subsamples=0"
        notes.append(f"selection_frequency is NaN: {reason}.")
    if is_dated_series(data):
        rows = get_subsample(data)
        summed_scores = rows["x"] @ weights["x"] + rows["y"] @ weights["y"]
        notes += make_seasonality_notes(data, rows.indices, summed_scores)
    return Fit(scanned, outputs, chosen | test.chosen, notes + test.notes)


def _make_grids(
    data: BlockDataset, n_features: FeatureCount, l1_bound: L1Bound, nonnegative: PerView[bool]
) -> tuple[ConstraintPair, list[str]]:
    """Return each view's candidate levels, sparsest first and equally many, with any notes."""
    counts: dict[str, int | Auto | None] = expand_per_view("n_features", n_features, VIEW_NAMES)
    bounds: dict[str, float | Auto | None] = expand_per_view("l1_bound", l1_bound, VIEW_NAMES)
    is_nonnegative: dict[str, bool] = expand_per_view("nonnegative", nonnegative, VIEW_NAMES)
    grids, notes = [], []
    for name in VIEW_NAMES:
        count, bound, feature_count = counts[name], bounds[name], data.views[name].feature_count
        if count is not None and bound is not None:
            raise InputError(f"Pass either n_features or l1_bound for {name}, not both.")
        if isinstance(count, int):
            levels = np.array([min(count, feature_count)])
            if count > feature_count:
                notes.append(
                    f"n_features={count} is capped at {feature_count}, the number of features of "
                    f"{name} in use."
                )
        elif bound is None:
            levels = _make_geometric_counts(feature_count)
        elif bound == "auto":
            levels = np.sqrt(_make_geometric_counts(feature_count))
        else:
            levels = np.array([bound])
        grids.append(SparsityConstraint(levels, bound is None, is_nonnegative[name]))
    size = max(len(grid.levels) for grid in grids)
    return [grid.select_levels(np.arange(size) * len(grid.levels) // size) for grid in grids], notes


def _make_geometric_counts(max_count: int) -> np.ndarray:
    """Return distinct integers from 1 to `max_count`, in an approximately geometric series."""
    counts = [1]
    for remaining in range(min(MAX_LEVELS, max_count) - 1, 0, -1):
        ratio = (max_count / counts[-1]) ** (1 / remaining)
        counts.append(max(counts[-1] + 1, round(counts[-1] * ratio)))
    return np.array(counts)


def _collect_chosen_levels(
    constraints: Sequence[ConstraintPair],
) -> dict[str, dict[str, list[float]]]:
    chosen: dict[str, dict[str, list[float]]] = {}
    for name, by_component in zip(VIEW_NAMES, zip(*constraints, strict=True), strict=True):
        parameter = "n_features" if by_component[0].is_count else "l1_bound"
        chosen.setdefault(parameter, {})[name] = [
            constraint.levels[0] for constraint in by_component
        ]
    return chosen
