"""Generalized CCA, for any number of views (Klami 2008, section 3.2.1)."""

import numpy as np

from daskdep.contract import (
    Example,
    Fit,
    NonNegativeInt,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.contract.examples import make_correlated_views
from daskdep.methods.canonical._model import MODEL_OUTPUTS, fit_model
from daskdep.methods.canonical._scores import transform_linear
from daskdep.methods.canonical._seasonality import make_model_seasonality_notes
from daskdep.methods.canonical._significance import (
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
from daskdep.stats.folds import AUXILIARY_INPUTS
from daskdep.views import AlignedViews, ViewSpec

GCCA_INPUTS = (ViewSpec("views", is_variadic=True), *AUXILIARY_INPUTS)
GCCA_OUTPUTS = MODEL_OUTPUTS | {
    "eigenvalue": Output(("component",), "The objective; at most the number of views minus 1"),
    "{view}/heldout_correlation": Output(
        ("component",), "Held-out correlation with the sum of the other views' scores"
    ),
}
OUTPUTS = GCCA_OUTPUTS | {
    "p_value": Output(("component",), "P-value of no two views sharing this many dimensions")
}


def make_three_view_example(rng: np.random.Generator) -> Example:
    views = make_correlated_views(rng, feature_counts=(5, 4, 3))
    return Example(dict(zip(("a", "b", "c"), views, strict=True)), {"n_components": 2})


@method(
    inputs=GCCA_INPUTS,
    outputs=OUTPUTS,
    example=make_three_view_example,
    memory=estimate_memory,
    transform=transform_linear,
    transforms_sparse_rows=True,
)
def gcca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    ridge: Ridge = "auto",
    scores: bool = True,
    n_pcs: PcCount = None,
    feature_weights: FeatureWeights = None,
    n_permutations: NonNegativeInt | None = None,
    solver: SolverName = "auto",
    max_iter: PositiveInt = 10,
    tol: PositiveFloat = 1e-4,
) -> Fit:
    """Generalized CCA: the most correlated linear projections of several views.

    It solves A w = λ B w, where B holds each view's covariance plus its ridge and A the
    cross-covariances (Klami 2008, section 3.2.1). With two views it equals `cca`. The variance of
    a view's scores grows with its contribution to the component, and averages 1 over the views.

    Parameters
    ----------
    n_components
        The number of components. By default as many as the views can share, up to 10.
    ridge
        Added to the diagonal of each view's covariance, after scaling: one value, or one per view.
        "auto" is chosen as in `cca`.
    scores
        Whether to return each sample's scores, which takes a second pass over the data.
    n_pcs
        Reduce each view to this number of principal components, or fraction of its variance.
    feature_weights
        Multipliers of the features after scaling, as in `cca`.
    n_permutations
        The minimum number of permutations in the step-down test, or 0 for none. By default as in
        `cca`.
    solver
        "tall", "wide" or "randomised", as in `cca`. "auto" depends only on the shapes.
    max_iter
        The maximum number of passes in each of the two stages of solver="randomised".
    tol
        The relative change of the eigenvalues at which solver="randomised" stops.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_digits
    >>> images = load_digits().images
    >>> bands = {"top": images[:, :3], "middle": images[:, 3:5], "bottom": images[:, 5:]}
    >>> daskdep.gcca(bands, n_components=2)["eigenvalue"].values.round(2)
    array([1.52, 1.29])
    """
    options = SolverOptions.from_parameters(
        inputs, n_components, ridge, n_pcs, feature_weights, max_iter, tol
    )
    inputs = inputs.keep_sparse()
    solver = choose_solver(inputs, solver, options.n_pcs)
    is_gaussian = expects_wilks_test(inputs, options)
    size = choose_test_subsample_size(inputs, n_permutations, has_gaussian_null=is_gaussian)
    model = fit_model(build_solver(inputs, solver, options, size), options)
    test = run_significance_test(model, options, n_permutations)
    outputs = model.make_outputs(scores=scores) | model.make_heldout_outputs()
    outputs |= {"eigenvalue": model.eigenvalues, "p_value": test.p_values}
    notes = model.make_notes(n_components) + test.notes + make_model_seasonality_notes(model)
    return Fit(model.solver.data, outputs, model.chosen | test.chosen | {"solver": solver}, notes)
