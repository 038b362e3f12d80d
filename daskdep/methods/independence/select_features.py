"""Feature selection by HSIC (slides, part 2)."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeInt,
    Output,
    PerView,
    PositiveFloat,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.independence._design_rows import (
    compute_q_values,
    list_test_notes,
    requires_design_test,
)
from daskdep.methods.independence._estimate import MIN_SAMPLES
from daskdep.methods.independence._selection.design_tests import DesignTest, make_scheme
from daskdep.methods.independence._selection.linear import CLASS_CRITERIA
from daskdep.methods.independence._selection.ranker import FeatureRanker, SelectionResult
from daskdep.methods.independence._selection.stability import compute_selection_frequencies
from daskdep.methods.independence._selection.table import build_table
from daskdep.methods.independence._selection.transform import (
    extract_selected_columns,
    make_selection_coords,
)
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.kernel_approximation import (
    Approximation,
    KernelName,
    choose_subsample_size,
    fit_kernel,
)
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.gram import KERNELS_WITH_BANDWIDTH, Kernel
from daskdep_workers.settings import get_setting

type Criterion = Literal["hsic", "pearson", "mean_difference", "t", "snr", "regularised"]
type SearchedBandwidth = PositiveFloat | Literal["auto", "median"]

MAX_AUTO_EXACT_ROWS = 5000
MAX_EXACT_ROWS = 100_000
MIN_SUBSAMPLE_ROWS = 64

OUTPUTS = {
    "x/rank": Output((FEATURES,), "Rank of the feature; 0 is the most relevant"),
    "x/selected": Output((FEATURES,), "Whether the feature is selected"),
    "x/p_value": Output((FEATURES,), "P-value for the irrelevance of the feature", optional=True),
    "x/q_value": Output((FEATURES,), "Benjamini-Hochberg adjusted p-value", optional=True),
    "x/position": Output(("selection",), "Index of the selected feature in x", optional=True),
    "x/columns": Output(
        ("sample", "selection"), "Values of the selected features, from transform", optional=True
    ),
    "x/score": Output((FEATURES,), "Univariate score of the feature", optional=True),
    "x/frequency": Output(
        (FEATURES,), "Fraction of the subsamples that select the feature", optional=True
    ),
    "hsic": Output(("size",), "HSIC between the target and the `size` top-ranked features"),
    "bandwidth": Output(("size",), "Bandwidth on these features, after scaling", optional=True),
}


def _make_example(rng: np.random.Generator) -> Example:
    x = rng.standard_normal((150, 12))
    return Example({"x": x, "y": (x[:, 2] * x[:, 3] > 0).astype(int)}, {"n_features": 2})


def _estimate_memory(inputs: AlignedViews, parameters: object) -> MemoryEstimate:
    feature_count = inputs.feature_counts["x"]
    subsample_bytes = 20 * feature_count * min(_choose_subsample_rows(inputs), inputs.n_samples)
    loaded_bytes = 24 * min(inputs.n_samples * feature_count, get_setting("max-selection-values"))
    screening_bytes = 1200 * feature_count + 24 * min(feature_count, 1500) ** 2
    block_bytes = 8 * feature_count * int(np.diff(inputs.block_offsets).max())
    return MemoryEstimate(
        driver=subsample_bytes + max(loaded_bytes, screening_bytes),
        task=screening_bytes + block_bytes,
    )


@method(
    inputs=[ViewSpec("x"), ViewSpec("y", "target"), *DESIGN_INPUTS],
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=extract_selected_columns,
)
def select_features(
    inputs: AlignedViews,
    *,
    n_features: PositiveInt | Literal["auto"] | None = "auto",
    fdr: Annotated[PositiveFloat, Field(lt=1)] | None = None,
    direction: Literal["backward", "forward"] = "backward",
    criterion: Criterion = "hsic",
    kernel: PerView[KernelName] = "auto",
    bandwidth: PerView[SearchedBandwidth] = "auto",
    degree: PositiveInt = 2,
    ridge: PositiveFloat = 0.1,
    step: Annotated[PositiveFloat, Field(lt=1)] | None = None,
    approximation: Approximation = "auto",
    n_subsamples: NonNegativeInt = 0,
) -> Fit:
    """Rank the features of x by the dependence of the target y on them, including interactions.

    Backward elimination (BAHSIC) starts from all features, adapts the bandwidth, removes the
    features whose removal lowers HSIC least, and repeats. The significant features are then moved
    ahead of the others. The target is class labels, or one or more numeric columns. `transform`
    returns the selected columns of new samples.

    The scores and the path are those of the data as given. The tests are conditional on
    `covariates` and `groups`, and for a time series on the calendar and a smooth trend.

    Parameters
    ----------
    covariates
        Variables that the tests condition on. Their effects may be nonlinear.
    groups
        Labels of dependent samples, such as donors. Features are tested within and between groups.
    n_features
        The number of features to select. "auto" selects the significant ones, which may be none.
    fdr
        The false discovery rate at which "auto" selects. By default it controls the family-wise
        error rate at about 5% instead.
    direction
        "forward" adds features one at a time. It is faster for selecting a few of very many, but
        can miss features that have an effect only in interaction.
    criterion
        "hsic", or a special case with a linear kernel. "pearson", "mean_difference", "t" (Welch's)
        and "snr" are univariate scores; "regularised" eliminates with the kernel K(K + λI)⁻¹.
    kernel
        One kernel, or one each for x and y. Class labels always use the delta kernel, and "auto"
        is Gaussian for numbers.
    bandwidth
        The bandwidth after scaling: one value, or one each for x and y. For x, "auto" searches
        multiples of the median distance for each subset of features; for y it is the median.
    degree
        The degree of the polynomial kernel.
    ridge
        For "regularised": λ / (n - 1), which is added to the diagonal of the covariance matrix.
    step
        The fraction of the features that one iteration removes. By default 0.1 for small inputs,
        and otherwise 0.3.
    approximation
        "exact" sums over all pairs of samples. "nystrom" makes passes over all samples against
        landmarks, on a shortlist of features. "auto" is exact up to 5,000 samples.
    n_subsamples
        The number of random halves of the samples on which to repeat the selection, for
        `x/frequency`. They are drawn in disjoint pairs, and keep each group together.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> x = np.random.default_rng(0).standard_normal((300, 40))
    >>> result = daskdep.select_features(x, x[:, 2] * x[:, 3] > 0)
    >>> np.flatnonzero(result["x/selected"])
    array([2, 3])
    """
    requested_count = n_features if isinstance(n_features, int) else None
    kernels: dict[str, KernelName] = expand_per_view("kernel", kernel, ("x", "y"))
    bandwidths: dict[str, SearchedBandwidth] = expand_per_view("bandwidth", bandwidth, ("x", "y"))
    _validate_parameters(
        inputs, requested_count, fdr, direction, criterion, kernels["x"], approximation
    )

    inputs = replace(inputs, views=inputs.views | {"x": inputs.keep_sparse().views["x"]})
    data = inputs.scan(subsample=_choose_subsample_rows(inputs))
    _validate_data(data, criterion, n_subsamples)
    scheme = make_scheme(data)
    table = build_table(
        data, _fit_target_kernel(data, criterion, kernels["y"], bandwidths["y"], degree)
    )
    data = replace(data, subsample=None)  # The table has a float32 copy.

    classes, is_small = data.views["y"].classes, data.n_samples <= MAX_AUTO_EXACT_ROWS
    ranker = FeatureRanker(
        n_features=requested_count and min(requested_count, table.feature_count),
        fdr=fdr,
        is_forward=direction == "forward",
        criterion=criterion,
        kernel=Kernel("gaussian" if kernels["x"] == "auto" else kernels["x"], degree=degree),
        bandwidth=bandwidths["x"],
        ridge=ridge,
        step_fraction=step,
        is_exact=approximation == "exact" or (approximation == "auto" and is_small),
        class_count=0 if classes is None else len(classes),
    )
    if ranker.is_exact and table.n_samples * table.feature_count <= get_setting(
        "max-selection-values"
    ):
        table = table.load_rows()
    design_test, design_p_values, frequency = None, None, None
    if requires_design_test(scheme):
        design_test = DesignTest(data, scheme, table, ranker.compute_p_values)
        design_p_values = design_test.compute_p_values()
    result = ranker.rank_features(table, design_p_values)
    if n_subsamples:
        frequency = compute_selection_frequencies(ranker, table, design_test, n_subsamples)
    return _make_fit(data, scheme, ranker, result, frequency, requested_count)


def _choose_subsample_rows(inputs: AlignedViews) -> int:
    return choose_subsample_size(inputs, None, MIN_SUBSAMPLE_ROWS)


def _validate_parameters(
    inputs: AlignedViews,
    n_features: int | None,
    fdr: float | None,
    direction: str,
    criterion: Criterion,
    x_kernel: KernelName,
    approximation: Approximation,
) -> None:
    feature_count = inputs.feature_counts["x"]
    if n_features and n_features > feature_count:
        raise InputError(f"n_features={n_features:,}, but x has {feature_count:,} features.")
    if n_features and fdr is not None:
        raise InputError(f'fdr={fdr} requires n_features="auto"; got n_features={n_features:,}.')
    if criterion == "regularised" and direction == "forward":
        raise InputError('criterion="regularised" requires direction="backward".')
    if approximation == "exact" and inputs.n_samples > MAX_EXACT_ROWS:
        raise InputError(
            f"Exact selection is limited to {MAX_EXACT_ROWS:,} samples; got "
            f'n_samples={inputs.n_samples:,}. Use approximation="nystrom".'
        )
    if x_kernel == "delta":
        raise InputError(
            'kernel="delta" is valid only for the target. Pass one kernel per view, such as '
            'kernel=["gaussian", "delta"].'
        )


def _validate_data(data: BlockDataset, criterion: Criterion, n_subsamples: int) -> None:
    min_samples = MIN_SAMPLES * (2 if n_subsamples else 1)
    if data.n_samples < min_samples:
        raise InputError(
            f"Feature selection with n_subsamples={n_subsamples} requires at least {min_samples} "
            f"samples; got n_samples={data.n_samples}."
        )
    if criterion in CLASS_CRITERIA and data.views["y"].classes is None:
        raise InputError(
            f'criterion="{criterion}" requires class labels in y. For a numeric target, use '
            'criterion="pearson".'
        )


def _fit_target_kernel(
    data: BlockDataset,
    criterion: Criterion,
    name: KernelName,
    bandwidth: SearchedBandwidth,
    degree: int,
) -> Kernel:
    if data.views["y"].holds_class_codes:
        return Kernel("delta")
    name = name if criterion == "hsic" else "linear"
    return fit_kernel(data, "y", name, "median" if bandwidth == "auto" else bandwidth, degree)


def _make_fit(
    data: BlockDataset,
    scheme: ResamplingScheme,
    ranker: FeatureRanker,
    result: SelectionResult,
    frequency: np.ndarray | None,
    requested_count: int | None,
) -> Fit:
    """Assemble the outputs. The features that are not in use are ranked last."""
    view, (order, path) = data.views["x"], result.ranking
    unused_indices = np.setdiff1d(np.arange(view.features.size), view.used_indices)
    rank = np.argsort(np.r_[view.used_indices[order], unused_indices])
    selected_count = requested_count or result.selected_count
    indices = np.flatnonzero(rank < selected_count)
    has_bandwidth = ranker.criterion == "hsic" and ranker.kernel.name in KERNELS_WITH_BANDWIDTH
    values = {
        "x/rank": rank,
        "x/selected": rank < selected_count,
        "x/position": indices if len(indices) else None,
        "x/p_value": result.p_values,
        "x/q_value": compute_q_values(result.p_values),
        "x/score": result.scores,
        "x/frequency": frequency,
        "hsic": np.array([point.hsic for point in path]),
        "bandwidth": np.array([point.bandwidth for point in path]) if has_bandwidth else None,
    }
    is_exact = ranker.is_exact or result.scores is not None
    chosen = {"n_features": selected_count, "approximation": "exact" if is_exact else "nystrom"}
    coords = {"size": [point.size for point in path], **make_selection_coords(view, indices)}
    notes = list_test_notes(scheme, result.p_values)
    if selected_count > result.selected_count:
        notes.append(
            f"n_features={selected_count:,} exceeds the {result.selected_count:,} non-constant "
            "features, so the selection includes constant ones."
        )
    if not result.selected_count:
        notes.append("No feature is significant, so none is selected. x/rank ranks all features.")
    return Fit(data, values, chosen, notes, coords)
