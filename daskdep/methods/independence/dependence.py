"""The dependence between each feature of one view and each feature of another (thesis 3.1)."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    MemoryEstimate,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.contract.examples import make_correlated_views
from daskdep.methods.independence._design_rows import (
    compute_design_p_values,
    compute_q_values,
    list_test_notes,
    requires_design_test,
)
from daskdep.methods.independence._estimate import require_min_samples
from daskdep.methods.independence._pairwise.contingency import (
    BayesFactor,
    MutualInformation,
    choose_bin_count,
)
from daskdep.methods.independence._pairwise.correlations import (
    STREAMED_KENDALL_BINS,
    KendallCorrelation,
    PearsonCorrelation,
    SpearmanCorrelation,
)
from daskdep.methods.independence._pairwise.design_test import compute_pair_p_values
from daskdep.methods.independence._pairwise.evaluation import (
    MAX_LOADED_VALUES,
    MAX_REFERENCE_ROWS,
    MAX_STREAMED_SUMS,
    AnyMeasure,
    PairwiseEvaluator,
)
from daskdep.methods.independence._pairwise.labeling import label_pair_arrays
from daskdep.methods.independence._pairwise.sparse_correlations import evaluate_sparse_pairs
from daskdep.methods.independence._pairwise.univariate_hsic import UnivariateHsic
from daskdep.methods.independence._unscaled import disable_standardization
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import AlignedViews, BlockDataset, ViewSpec

type MeasureName = Literal[
    "pearson", "spearman", "kendall", "mutual_information", "bayes_factor", "hsic"
]

OUTPUTS = {
    "statistic": Output((FEATURES,), "The measure, by feature of x and feature of y"),
    "p_value": Output((FEATURES,), "P-value for the independence of the two features"),
    "q_value": Output((FEATURES,), "Benjamini-Hochberg adjusted p-value, over all pairs"),
    "n_complete": Output(
        (FEATURES,), "Number of samples that have both features, if any is missing", optional=True
    ),
}


def _make_example(rng: np.random.Generator) -> Example:
    x, y = make_correlated_views(rng)
    return Example({"x": x, "y": y})


def _estimate_memory(inputs: AlignedViews, parameters: object) -> MemoryEstimate:
    x_count, y_count = feature_counts = [inputs.feature_counts[view] for view in "xy"]
    loaded_values = sum(min(inputs.n_samples * size, MAX_LOADED_VALUES) for size in feature_counts)
    return MemoryEstimate(
        driver=64 * x_count * y_count + 24 * loaded_values,
        task=16 * min(x_count * y_count * STREAMED_KENDALL_BINS**2, MAX_STREAMED_SUMS),
        advice="Use fewer features per call",
    )


@method(
    inputs=(*(ViewSpec(name, allows_missing_values=True) for name in "xy"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    option_defaults={"missing": "pairwise"},
)
def dependence(
    inputs: AlignedViews,
    *,
    measure: MeasureName = "pearson",
    n_bins: Annotated[PositiveInt, Field(ge=2, le=256)] | None = None,
    prior: PositiveFloat = 1.0,
) -> Fit:
    """Measure and test the dependence between each feature of x and each feature of y.

    `statistic` is always that of the data as given. The p-values and q-values are conditional on
    `covariates` and `groups`, and for a time series on the calendar and a smooth trend. By default
    each pair uses the samples in which both features are observed.

    Parameters
    ----------
    covariates
        Variables that the tests condition on. Their effects may be nonlinear.
    groups
        Labels of dependent samples, such as donors. Pairs are tested within and between groups.
    measure
        A correlation: "pearson", "spearman" or "kendall" (τ-b). Or a measure of any form of
        dependence: "mutual_information" of the binned values, in nats; "bayes_factor", the log
        Bayes factor for dependence in the same contingency table; or "hsic", with Gaussian kernels
        of median bandwidth.
    n_bins
        The number of quantile bins, for "mutual_information" and "bayes_factor". The default gives
        about ten samples per cell of the contingency table, with 3 to 16 bins.
    prior
        The Dirichlet prior's pseudocount in each cell, for "bayes_factor".

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_linnerud
    >>> exercise, body = load_linnerud(return_X_y=True)
    >>> daskdep.dependence(exercise, body, measure="spearman")["statistic"].values[1].round(2)
    array([-0.58, -0.72,  0.18])
    """
    data = _scan_inputs(inputs, measure)
    n_bins = n_bins or choose_bin_count(data.n_samples)
    is_streamed = _requires_streaming(data, measure)
    evaluator = PairwiseEvaluator(
        data if measure == "pearson" else _use_original_units(data),
        make_measure(measure, data.n_samples, n_bins, prior, is_streamed=is_streamed),
    )
    if _is_sparse(data):
        is_streamed = measure == "pearson"
        statistic, p_value, counts = evaluate_sparse_pairs(evaluator, uses_ranks=not is_streamed)
    else:
        statistic, p_value, counts = evaluator.evaluate_pairs()
    scheme = ResamplingScheme.from_dataset(data)
    if requires_design_test(scheme):
        test_rows, is_signed = (
            partial(compute_pair_p_values, evaluator),
            evaluator.measure.is_monotonic,
        )
        p_value = compute_design_p_values(data, scheme, test_rows, is_signed=is_signed)
        p_value[np.isnan(statistic)] = np.nan
    arrays = {"statistic": statistic, "p_value": p_value, "q_value": compute_q_values(p_value)}
    values, coords = label_pair_arrays(
        arrays if counts is None else arrays | {"n_complete": counts},
        data.views,
        categorical_views=[view for view in "xy" if evaluator.count_classes(view)],
    )
    is_binned = isinstance(evaluator.measure, MutualInformation)
    chosen = {"streamed": is_streamed} | ({"n_bins": n_bins} if is_binned else {})
    return Fit(data, values, chosen, list_test_notes(scheme, p_value), coords)


def _scan_inputs(inputs: AlignedViews, measure: MeasureName) -> BlockDataset:
    """Keep sparse views sparse for the measures that are products, unless values are missing."""
    if measure not in ("pearson", "spearman"):
        return inputs.scan()
    data = inputs.keep_sparse().scan()
    return inputs.scan() if _is_sparse(data) and data.incomplete_views else data


def _is_sparse(data: BlockDataset) -> bool:
    return bool(data.values_per_row)


def _requires_streaming(data: BlockDataset, measure: MeasureName) -> bool:
    """Pearson's correlation is exact when streamed, so it loads only what takes a single pass."""
    max_features = max(data.views[view].feature_count for view in "xy")
    if data.n_samples * max_features <= MAX_LOADED_VALUES:
        return False
    return data.n_samples > MAX_REFERENCE_ROWS or measure == "pearson"


def _use_original_units(data: BlockDataset) -> BlockDataset:
    """Subtracting a mean that an extreme outlier dominates would round distinct values to ties."""
    views = {
        name: disable_standardization(view) if view.classes is None else view
        for name, view in data.views.items()
    }
    return replace(data, views=views)


def make_measure(
    name: MeasureName, n_samples: int, n_bins: int, prior: float, *, is_streamed: bool
) -> AnyMeasure:
    match name:
        case "pearson":
            return PearsonCorrelation(n_samples, is_streamed)
        case "spearman":
            return SpearmanCorrelation(n_samples, is_streamed)
        case "kendall":
            return KendallCorrelation(n_samples, is_streamed)
        case "mutual_information":
            return MutualInformation(n_samples, is_streamed, n_bins)
        case "bayes_factor":
            return BayesFactor(n_samples, is_streamed, n_bins, prior)
        case "hsic":
            require_min_samples(n_samples)
            return UnivariateHsic(n_samples, is_streamed)
