"""Canonical correlation analysis (Klami 2008, section 3.2.1)."""

from typing import Annotated

import numpy as np
from pydantic import Field

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    NonNegativeInt,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.contract.examples import make_correlated_views
from daskdep.errors import InputError
from daskdep.methods.canonical._bootstrap import (
    choose_bootstrap_subsample_size,
    compute_cross_loading_maps,
    run_bootstrap,
)
from daskdep.methods.canonical._model import MODEL_OUTPUTS, CcaModel, fit_model
from daskdep.methods.canonical._scores import (
    load_covariate_slopes,
    load_projections,
    sum_matrix_chains,
    transform_linear,
)
from daskdep.methods.canonical._seasonality import make_model_seasonality_notes
from daskdep.methods.canonical._significance import (
    TEST_OUTPUTS,
    choose_test_subsample_size,
    expects_wilks_test,
    run_significance_test,
)
from daskdep.methods.canonical._solver import PcCount, Ridge, SolverOptions
from daskdep.methods.canonical._solver_selection import (
    SolverName,
    build_solver,
    choose_solver,
    estimate_memory,
)
from daskdep.methods.canonical._weights import FeatureWeights
from daskdep.stats.folds import AUXILIARY_INPUTS, COVARIATES, has_independent_rows
from daskdep.views import AlignedViews, BlockDataset, ViewSpec

DEFAULT_MAP_REPLICATES = 200

_MAP_DIMS = (FEATURES, "component")
_INTERVAL = Output((*_MAP_DIMS, "bound"), "Bootstrap percentile interval", optional=True)
OUTPUTS = {
    **MODEL_OUTPUTS,
    **TEST_OUTPUTS,
    "correlation_interval": Output(("component", "bound"), "Bootstrap interval", optional=True),
    "{view}/regression": Output(_MAP_DIMS, "Regression slope on the other view's score"),
    "{view}/predicted": Output(
        ("sample", FEATURES),
        "Prediction from the other view",
        optional=True,
        constant="mean",
        has_input_units=True,
    ),
    "{view}/weights_interval": _INTERVAL,
    "{view}/loadings_interval": _INTERVAL,
    "{view}/cross_loadings": Output(
        _MAP_DIMS, "Correlation with the other view's score", optional=True
    ),
    "{view}/q_value": Output(
        _MAP_DIMS, "Benjamini-Hochberg q-value of the cross-loading", optional=True, constant=1
    ),
}


def _make_example(rng: np.random.Generator) -> Example:
    x, y = make_correlated_views(rng)
    return Example({"x": x, "y": y}, {"n_components": 2})


def _predict_views(fitted: FittedResult, data: BlockDataset) -> Fit:
    """Predict each view from the other view's scores and from the covariates."""
    outputs = {}
    for source, (weights, slopes) in load_projections(fitted, data).items():
        target = "y" if source == "x" else "x"
        view, regression = fitted.views[target], fitted[f"{target}/regression"].T
        chains = {source: [weights, regression]}
        if COVARIATES in data.views:
            direct_slopes = load_covariate_slopes(fitted, target).T * view.scale
            chains[COVARIATES] = [direct_slopes - slopes.T @ weights @ regression]
        outputs[f"{target}/predicted"] = sum_matrix_chains(data, chains, view.mean, name="predict")
    return Fit(data, outputs)


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *AUXILIARY_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=estimate_memory,
    transform=transform_linear,
    transforms_sparse_rows=True,
    predict=_predict_views,
)
def cca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    ridge: Ridge = "auto",
    scores: bool = True,
    n_pcs: PcCount = None,
    feature_weights: FeatureWeights = None,
    n_permutations: NonNegativeInt | None = None,
    n_bootstrap: NonNegativeInt = 0,
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.95,
    maps: bool = False,
    solver: SolverName = "auto",
    max_iter: PositiveInt = 10,
    tol: PositiveFloat = 1e-4,
) -> Fit:
    """Canonical correlation analysis: the most correlated linear projections of two views.

    Each pair of weights maximizes uᵀCxy v subject to uᵀ(Cxx + ridge I)u = vᵀ(Cyy + ridge I)v = 1,
    and is orthogonal in those metrics to the earlier pairs (Klami 2008, section 3.2.1).

    Parameters
    ----------
    covariates
        Variables that are regressed out of both views before the fit.
    sample_weights
        The relative weight of each sample.
    groups
        Labels of dependent samples, which stay together in folds and resamples. Dependence is
        tested within the groups and between their means.
    n_components
        The number of pairs, at most the smaller rank. By default all, up to 10.
    ridge
        Added to the diagonal of each view's covariance, after scaling: one value, or one per view.
        "auto" is 0 with ten or more samples per feature, and otherwise 0 unless a ridge is
        significantly better in cross-validation.
    scores
        Whether to return each sample's scores, which takes a second pass over the data.
    n_pcs
        Reduce each view to this number of principal components, or if below 1 to this fraction of
        its variance: one value, or one per view.
    feature_weights
        Multipliers of the features after scaling: an array, or "coslat" for the square root of the
        cosine of the latitude; one for all views, or one per view.
    n_permutations
        The minimum number of permutations in the step-down test, or 0 for none. By default Wilks'
        test is used where it is valid and has power; otherwise 1023, or 255 above 500 samples.
    n_bootstrap
        The number of replicates for confidence intervals of the correlations, weights and loadings.
    confidence
        The confidence level of the intervals.
    maps
        Whether to return each feature's correlation with the other view's score, and its q-value.
    solver
        "tall" and "wide" are exact, for few features and few samples respectively; "randomised" is
        for many of both. "auto" depends only on the shapes of the views.
    max_iter
        The maximum number of passes in each of the two stages of solver="randomised".
    tol
        The relative change of the singular values at which solver="randomised" stops.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_linnerud
    >>> exercise, body = load_linnerud(return_X_y=True)
    >>> daskdep.cca(exercise, body, ridge=0)["correlation"].values.round(3)
    array([0.796, 0.201, 0.073])
    """
    options = SolverOptions.from_parameters(
        inputs, n_components, ridge, n_pcs, feature_weights, max_iter, tol
    )
    inputs = inputs.keep_sparse()
    solver = choose_solver(inputs, solver, () if n_bootstrap or maps else options.n_pcs)
    needs_bootstrap = maps and not has_independent_rows(inputs)
    n_bootstrap = _choose_replicate_count(solver, n_bootstrap, is_required=needs_bootstrap)
    subsample_size = _choose_subsample_size(inputs, options, n_permutations, n_bootstrap)

    model = fit_model(build_solver(inputs, solver, options, subsample_size), options)
    p_values, chosen_test, test_notes = run_significance_test(model, options, n_permutations)
    notes = model.make_notes(n_components) + test_notes + make_model_seasonality_notes(model)
    if maps and not model.solver.has_independent_rows:  # Serial rows are detected in the scan.
        n_bootstrap = _choose_replicate_count(solver, n_bootstrap, is_required=True)
    outputs = model.make_outputs(scores=scores)
    outputs |= _regress_on_other_view(model)
    outputs |= {"p_value": p_values, "singular_value": np.minimum(model.eigenvalues, 1)}
    bootstrap = run_bootstrap(model, p_values, n_bootstrap, confidence) if n_bootstrap else None
    if bootstrap:
        outputs |= bootstrap.intervals
    if maps:
        outputs |= compute_cross_loading_maps(model, p_values, bootstrap)

    chosen = model.chosen | chosen_test | {"solver": solver}
    coords = {"bound": ["lower", "upper"]}
    return Fit(model.solver.data, outputs, chosen, notes, coords)


def _choose_replicate_count(solver: SolverName, n_bootstrap: int, *, is_required: bool) -> int:
    count = n_bootstrap or (DEFAULT_MAP_REPLICATES if is_required else 0)
    if count and solver == "randomised":
        raise InputError(
            'solver="randomised" does not support a bootstrap, which n_bootstrap and maps of '
            'dependent samples require. Use fewer samples or features, or solver="tall" or "wide" '
            "if that fits in memory."
        )
    return count


def _choose_subsample_size(
    inputs: AlignedViews, options: SolverOptions, n_permutations: int | None, n_bootstrap: int
) -> int:
    is_gaussian = expects_wilks_test(inputs, options)
    size = choose_test_subsample_size(inputs, n_permutations, has_gaussian_null=is_gaussian)
    return max(size, choose_bootstrap_subsample_size(inputs)) if n_bootstrap else size


def _regress_on_other_view(model: CcaModel) -> dict[str, np.ndarray]:
    (x, y), views = model.components.covariances, model.solver.data.views
    return {
        "x/regression": y.regress_on_scores(x.between) * views["x"].scale[:, None],
        "y/regression": x.regress_on_scores(y.between) * views["y"].scale[:, None],
    }
