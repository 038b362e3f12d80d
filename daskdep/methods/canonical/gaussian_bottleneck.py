"""The Gaussian information bottleneck (Chechik et al. 2005; Klami 2008, section 3.2.4)."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.contract.examples import make_correlated_views
from daskdep.errors import InputError
from daskdep.methods.canonical._model import MODEL_OUTPUTS
from daskdep.methods.canonical._scores import transform_linear
from daskdep.methods.canonical._solver import Ridge
from daskdep.methods.canonical._solver_selection import choose_solver, estimate_solver_memory
from daskdep.methods.canonical.cca import cca
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.folds import COVARIATES
from daskdep.views import AlignedViews, BlockDataset, ViewSpec

MAX_SQUARED_CORRELATION = 1 - 1e-12
"""A correlation of 1 would require infinite weights."""

OUTPUTS = {
    "x/weights": Output((FEATURES, "component"), "Coefficient of the centered feature"),
    "x/scores": Output(("sample", "component"), "The representation, before unit noise is added"),
    "x/covariate_slopes": MODEL_OUTPUTS["{view}/covariate_slopes"],
    "correlation": Output(("component",), "Canonical correlation"),
    "critical_beta": Output(("component",), "The beta above which the component is non-zero"),
    "information": Output(("component",), "Mutual information of the component and y, in nats"),
    "compression": Output(("component",), "Mutual information of the component and x, in nats"),
}


class _MemoryParameters(Protocol):
    n_components: int | None


def _make_example(rng: np.random.Generator) -> Example:
    return Example(dict(zip("xy", make_correlated_views(rng), strict=True)), {"n_components": 3})


def _estimate_memory(inputs: AlignedViews, parameters: _MemoryParameters) -> MemoryEstimate:
    estimate = estimate_solver_memory(inputs, choose_solver(inputs), parameters.n_components)
    return estimate._replace(advice="Use fewer features or fewer samples")


def _transform_x(fitted: FittedResult, data: BlockDataset) -> Fit:
    if "x" not in data.views:
        raise InputError("gaussian_bottleneck compresses x, so transform requires x.")
    selected = data.select_views("x", *data.views.keys() & {COVARIATES})
    return Fit(data, transform_linear(fitted, selected).values)


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform_x,
)
def gaussian_bottleneck(
    inputs: AlignedViews,
    *,
    beta: PositiveFloat = 10.0,
    n_components: PositiveInt | None = None,
    ridge: Ridge = "auto",
) -> Fit:
    """The noisy linear map of x that best trades compression against information about y.

    T = x @ weights + unit noise minimizes I(X; T) - beta I(T; Y) for Gaussian views. The weights
    are those of CCA times √((beta ρ² - 1) / (1 - ρ²)), and 0 where beta ρ² is below 1.

    Parameters
    ----------
    covariates
        Variables that are regressed out of both views. The information is conditional on them.
    groups
        Labels of dependent samples, which stay together in folds.
    beta
        The weight of the information about y, relative to compression.
    n_components
        The maximum number of components. By default all, up to 10.
    ridge
        As in `cca`. With a ridge, ρ is the correlation on held-out samples. With "auto" it is
        at most one standard error above that.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_linnerud
    >>> result = daskdep.gaussian_bottleneck(*load_linnerud(return_X_y=True), beta=5, ridge=0)
    >>> result["critical_beta"].values.round(1), result["information"].values.round(2)
    (array([  1.6,  24.9, 189.9]), array([0.39, 0.  , 0.  ]))
    """
    fit = cca.function(inputs, n_components=n_components, ridge=ridge, n_permutations=0)
    correlation = _estimate_correlation(fit, is_automatic=ridge == "auto")
    squared = np.minimum(np.fmax(correlation, 0) ** 2, MAX_SQUARED_CORRELATION)
    score_variances = np.maximum(beta * squared - 1, 0) / (1 - squared)
    compression = np.log1p(score_variances) / 2
    outputs = {
        "x/weights": fit.values["x/weights"] * np.sqrt(score_variances),
        "x/scores": fit.values["x/scores"] * np.sqrt(score_variances),
        "x/covariate_slopes": fit.values.get("x/covariate_slopes"),
        "correlation": np.sqrt(squared),
        "critical_beta": np.divide(
            1, squared, out=np.full_like(squared, np.inf), where=squared > 0
        ),
        "information": compression - np.log1p(score_variances * (1 - squared)) / 2,
        "compression": compression,
    }
    notes = [note for note in fit.notes if not note.startswith("p_value")]
    return replace(fit, values=outputs, notes=notes, coords={})


def _estimate_correlation(fit: Fit, *, is_automatic: bool) -> np.ndarray:
    """Correct the training correlations for overfitting, unless `ridge=0` was requested."""
    training, heldout = fit.values["correlation"], fit.values["heldout_correlation"]
    if fit.values["x/ridge"] > 0 or fit.values["y/ridge"] > 0:
        return heldout
    if not is_automatic:
        return training
    standard_error = (1 - heldout**2) / np.sqrt(fit.data.n_samples)
    return np.minimum.accumulate(np.fmin(training, heldout + standard_error))
