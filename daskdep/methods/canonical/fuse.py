"""Data fusion by CCA, and the view-specific residuals (Klami 2008, sections 4.1.1 and 4.1.2)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Annotated

import numpy as np
from pydantic import Field

from daskdep.contract import FEATURES, Fit, FittedResult, Output, PositiveFloat, PositiveInt, method
from daskdep.methods.canonical._cross_validation import cross_validate_ridges
from daskdep.methods.canonical._model import CcaModel, fit_model
from daskdep.methods.canonical._scores import (
    OutputValues,
    Projection,
    SampleArray,
    load_projections,
    project_views,
)
from daskdep.methods.canonical._seasonality import make_model_seasonality_notes
from daskdep.methods.canonical._shared_dimension import run_dimension_test
from daskdep.methods.canonical._significance import choose_test_subsample_size
from daskdep.methods.canonical._solver import PcCount, Ridge, SolverOptions
from daskdep.methods.canonical._solver_selection import (
    SolverName,
    build_solver,
    choose_solver,
    estimate_memory,
)
from daskdep.methods.canonical._weights import FeatureWeights
from daskdep.methods.canonical.gcca import GCCA_INPUTS, GCCA_OUTPUTS, make_three_view_example
from daskdep.stats.folds import COVARIATES, get_covariates, has_independent_rows, list_main_views
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput

OUTPUTS = GCCA_OUTPUTS | {
    "fused": Output(("sample", "component"), "Sum of the views' scores"),
    "p_value": Output(("component",), "P-value of the component", optional=True),
    "{view}/pattern": Output((FEATURES, "component"), "Regression slope on the view's own score"),
    "{view}/residual_variance": Output((), "Fraction of the view's variance in its residual"),
    "{view}/residual": Output(
        ("sample", FEATURES),
        "Centered view minus its regression on its scores",
        optional=True,
        has_input_units=True,
    ),
}


def _transform_views(fitted: FittedResult, data: BlockDataset) -> Fit:
    """`fused` requires all views; each other output requires only its own."""
    projections = load_projections(fitted, data)
    outputs = project_views(data, projections)
    if len(projections) == len(list_main_views(fitted.views)):
        outputs["fused"] = reduce(add, outputs.values())
    if fitted.parameters["residuals"]:
        patterns = {name: fitted[f"{name}/pattern"] for name in projections}
        outputs |= _compute_residuals(data, projections, patterns)
    return Fit(data, outputs)


@method(
    inputs=GCCA_INPUTS,
    outputs=OUTPUTS,
    example=make_three_view_example,
    memory=estimate_memory,
    transform=_transform_views,
)
def fuse(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    ridge: Ridge = "auto",
    alpha: Annotated[float, Field(ge=0.001, le=0.5)] = 0.02,
    residuals: bool = True,
    n_pcs: PcCount = None,
    feature_weights: FeatureWeights = None,
    solver: SolverName = "auto",
    max_iter: PositiveInt = 10,
    tol: PositiveFloat = 1e-4,
) -> Fit:
    """Fuse several views into one representation of their shared variation.

    It is the sum of the views' `gcca` scores, in the dimensions whose eigenvalues exceed those of
    independent views (Klami 2008, section 4.1.1). Each view's residual is the part that its
    scores do not explain (section 4.1.2).

    Parameters
    ----------
    n_components
        The number of dimensions. By default a test chooses it, and it may be 0.
    ridge
        Added to the diagonal of each view's covariance, after scaling: one value, or one per view.
        "auto" is 0 with ten or more samples per feature, and otherwise the ridge whose components
        share the most variance on held-out samples.
    alpha
        The significance level: the probability of finding a dimension in independent views.
    residuals
        Whether to return each view's residuals, which are as large as the view.
    n_pcs
        Reduce each view to this number of principal components, or fraction of its variance.
    feature_weights
        Multipliers of the features after scaling, as in `cca`.
    solver
        "tall", "wide" or "randomised", as in `cca`. "auto" depends only on the shapes.
    max_iter
        The maximum number of passes in each of the two stages of solver="randomised".
    tol
        The relative change of the eigenvalues at which solver="randomised" stops.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> shared = rng.normal(size=(500, 2))
    >>> views = [shared @ rng.normal(size=(2, 8)) + rng.normal(size=(500, 8)) for _ in range(3)]
    >>> daskdep.fuse(views)["fused"].shape
    (500, 2)
    """
    options = SolverOptions.from_parameters(
        inputs, n_components, ridge, n_pcs, feature_weights, max_iter, tol
    )
    inputs = inputs if residuals else inputs.keep_sparse()
    solver = choose_solver(inputs, solver, options.n_pcs)
    # The most correlated directions may hold almost none of the views' variance, so the final
    # ridge maximizes the redundancy index.
    if n_components is None:
        is_gaussian = has_independent_rows(inputs)
        subsample_size = choose_test_subsample_size(inputs, None, has_gaussian_null=is_gaussian)
        model = fit_model(build_solver(inputs, solver, options, subsample_size), options)
        p_values, chosen, notes = run_dimension_test(model, alpha)
        model = _set_dimension(model, len(p_values))
    else:
        subsample_size = choose_test_subsample_size(inputs, 0) if inputs.is_time_series else 0
        cca_solver = build_solver(inputs, solver, options, subsample_size)
        model = fit_model(cca_solver, options, by_redundancy=True)
        p_values, chosen, notes = None, {}, []

    outputs, scores = model.make_outputs(scores=False), model.compute_scores()
    outputs |= scores | {"fused": reduce(add, scores.values())}
    outputs |= model.make_heldout_outputs()
    outputs |= {"eigenvalue": model.eigenvalues, "p_value": p_values}
    outputs |= _regress_on_own_scores(model, residuals=residuals)
    notes = model.make_notes(n_components) + notes + make_model_seasonality_notes(model)
    if not model.n_components:
        notes.append(f"The views share no dimension that is significant at alpha={alpha}.")
    return Fit(model.solver.data, outputs, model.chosen | chosen | {"solver": solver}, notes)


def _set_dimension(model: CcaModel, n_components: int) -> CcaModel:
    """Choose the ridge again for `n_components`, unless the subspace was refined for one ridge."""
    if not (n_components and model.solver.is_exact):
        return replace(model, n_components=n_components)
    validation = cross_validate_ridges(
        model.solver.folds,
        model.ridge_candidates,
        n_components,
        by_redundancy=True,
        refit_folds=model.solver.refit_folds,
    )
    return replace(model, n_components=n_components, validation=validation)


def _regress_on_own_scores(model: CcaModel, *, residuals: bool) -> OutputValues:
    solver, projections, patterns = model.solver, {}, {}
    outputs: OutputValues = {}
    views = zip(
        solver.view_names, model.components.covariances, solver.feature_weights, strict=True
    )
    for name, covariances, feature_weights in views:
        slopes = covariances.regress_on_scores(covariances.within)
        explained = (slopes * covariances.within).sum(axis=1)
        fraction = float(covariances.compute_variance_fraction(explained, feature_weights))
        projections[name] = covariances.projection
        patterns[name] = slopes * solver.data.views[name].scale[:, None]
        outputs[f"{name}/pattern"] = patterns[name]
        outputs[f"{name}/residual_variance"] = max(1 - fraction, 0.0)
    if residuals:
        outputs |= _compute_residuals(solver.to_row_dataset(), projections, patterns)
    return outputs


def _compute_residuals(
    data: BlockDataset, projections: Mapping[str, Projection], patterns: Mapping[str, np.ndarray]
) -> dict[str, SampleArray]:
    residuals = {}
    for name, projection in projections.items():
        view, path = data.views[name], f"{name}/residual"
        function = partial(_compute_block_residual, name, view.scale, projection, patterns[name])
        selected = data.select_views(name, *data.views.keys() & {COVARIATES})
        outputs = {"residual": RowOutput((view.feature_count,))}
        residuals[path] = selected.map_rows(function, outputs, name="residual")["residual"]
    return residuals


def _compute_block_residual(
    name: str, scale: np.ndarray, projection: Projection, pattern: np.ndarray, rows: RowBlock
) -> dict[str, np.ndarray]:
    weights, slopes = projection
    values = rows[name] - get_covariates(rows) @ slopes.T if slopes.size else rows[name]
    return {"residual": values * scale - values @ weights @ pattern.T}
