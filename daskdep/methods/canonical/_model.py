"""Ridge CCA of two or more views: reduce them, choose the ridge, and solve on all rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskdep.contract import FEATURES, Output
from daskdep.errors import InputError
from daskdep.methods.canonical._cross_validation import RidgeValidation, cross_validate_ridges
from daskdep.methods.canonical._eigenproblem import (
    WhitenedViews,
    count_max_components,
    count_pcs_for_variance,
    is_degenerate,
    solve_eigenproblem,
)
from daskdep.methods.canonical._folds import set_pc_counts
from daskdep.methods.canonical._scores import (
    LINEAR_OUTPUTS,
    OutputValues,
    SampleArray,
    ScoreCovariances,
    make_component_cap_notes,
    make_view_outputs,
)
from daskdep.methods.canonical._solver import (
    MIN_ROWS_PER_FEATURE,
    CcaSolver,
    CoordinateFit,
    SolverOptions,
)
from daskdep.stats.linear import MIN_DIVISOR, compute_signs

RELATIVE_RIDGES = np.r_[0, np.logspace(-2, 2, 9)]
"""The candidates for "auto", in units of a view's total variance divided by the number of rows."""

MODEL_OUTPUTS = LINEAR_OUTPUTS | {
    "converged": Output((), "Whether the solver reached its tolerance"),
    "{view}/ridge": Output((), "Ridge added to the diagonal of the view's covariance"),
    "{view}/covariate_slopes": Output(
        (FEATURES, "covariate"), "Regression slope on each covariate in use", optional=True
    ),
}


class CanonicalComponents(NamedTuple):
    """A fit on all rows, in the solver's coordinates and in terms of the features."""

    fit: CoordinateFit
    covariances: list[ScoreCovariances]

    @classmethod
    def from_weights(cls, solver: CcaSolver, weights: list[np.ndarray]) -> CanonicalComponents:
        """Orient each component so that the first view's largest loading is positive."""
        counts = np.ones(len(solver.folds.sizes), int)
        covariances = solver.compute_score_covariances(CoordinateFit(counts, weights))
        signs = compute_signs(covariances[0].loadings)
        fit = CoordinateFit(counts, [matrix * signs for matrix in weights])
        return cls(fit, [view.scale_scores(signs) for view in covariances])

    @property
    def correlation(self) -> np.ndarray:
        """The correlation of the scores, as `compute_score_correlation` defines it."""
        stds = np.array([view.score_std for view in self.covariances])
        covariance = sum((view.weights * view.between).sum(axis=0) for view in self.covariances)
        norm = stds.sum(axis=0) ** 2 - (stds**2).sum(axis=0)
        return np.clip(covariance / np.maximum(norm, MIN_DIVISOR), 0 if len(stds) == 2 else -1, 1)

    def make_outputs(self, solver: CcaSolver) -> OutputValues:
        """Return `correlation`, and each view's outputs other than its scores."""
        outputs: OutputValues = {"correlation": self.correlation}
        views = zip(solver.view_names, self.covariances, solver.feature_weights, strict=True)
        for name, covariances, feature_weights in views:
            outputs |= make_view_outputs(solver.data, name, covariances, feature_weights)
        return outputs


@dataclass(frozen=True)
class CcaModel:
    """A validated ridge, and the components that it gives."""

    solver: CcaSolver
    unrefined_solver: CcaSolver
    """The solver before refinement, whose coordinates do not depend on the validation folds."""
    whitened: WhitenedViews
    ridge_candidates: np.ndarray
    validation: RidgeValidation
    n_components: int

    @property
    def ridges(self) -> np.ndarray:
        return self.ridge_candidates[self.validation.best_index]

    @cached_property
    def solution(self) -> tuple[np.ndarray, CanonicalComponents]:
        """The eigenvalues and the components. The first access may take a pass."""
        solution = solve_eigenproblem(self.whitened, self.ridges[None], self.n_components)
        weights = [by_ridge[0] for by_ridge in solution.weights]
        return solution.eigenvalues[0], CanonicalComponents.from_weights(self.solver, weights)

    @cached_property
    def whitened_subsample(self) -> list[np.ndarray]:
        """Each view's whitened rows, for an exact solver."""
        bases = [whitening.basis for whitening in self.whitened.whitenings]
        return self.solver.subsample.compute_scores(self.whitened, bases)

    @property
    def eigenvalues(self) -> np.ndarray:
        return self.solution[0]

    @property
    def components(self) -> CanonicalComponents:
        return self.solution[1]

    @property
    def chosen(self) -> dict[str, object]:
        """The entries of `attrs["chosen"]`."""
        chosen = {"ridge": self.ridges, "n_components": self.n_components}
        is_reduced = any(options.n_pcs for options in self.solver.folds.options)
        return chosen | ({"n_pcs": self.whitened.ranks} if is_reduced else {})

    def compute_scores(self) -> dict[str, SampleArray]:
        return self.solver.compute_scores(*self.components)

    def make_outputs(self, *, scores: bool) -> OutputValues:
        """Return the arrays of `MODEL_OUTPUTS`."""
        outputs = self.components.make_outputs(self.solver)
        outputs["heldout_correlation"] = self.validation.pooled_correlation[: self.n_components]
        outputs["converged"] = self.solver.converged
        for name, ridge in zip(self.solver.view_names, self.ridges, strict=True):
            outputs[f"{name}/ridge"] = ridge
        if scores:
            outputs |= self.compute_scores()
        return outputs

    def make_heldout_outputs(self) -> OutputValues:
        """Return each view's held-out correlation with the others."""
        return {
            f"{name}/heldout_correlation": self.validation.compute_view_correlation(view)[
                : self.n_components
            ]
            for view, name in enumerate(self.solver.view_names)
        }

    def make_notes(self, requested_components: int | None) -> list[str]:
        notes = make_component_cap_notes(
            requested_components, self.n_components, self.solver.view_names, self.whitened.ranks
        )
        if np.isnan(self.validation.score_products).any():
            notes.append("heldout_correlation is NaN: too few samples can be held out.")
        if not self.solver.converged:
            notes.append('solver="randomised" did not converge to tol within max_iter passes.')
        return notes


def fit_model(
    solver: CcaSolver,
    options: SolverOptions,
    *,
    relative_ridges: np.ndarray | None = None,
    by_redundancy: bool = False,
) -> CcaModel:
    """Fit ridge CCA. `relative_ridges` overrides the candidates for an automatic ridge."""
    solver = reduce_views(solver, options.n_pcs)
    if relative_ridges is None:
        relative_ridges = _list_relative_ridges(solver, options)
    for_ridge = relative_ridges.any() or any(ridge not in (0, "auto") for ridge in options.ridges)
    whitened = solver.folds.whiten_views(for_ridge=bool(for_ridge))
    candidates = _make_ridge_candidates(solver, whitened, options.ridges, relative_ridges)
    n_components = min(options.n_components, count_max_components(whitened.ranks))
    validation = cross_validate_ridges(
        solver.folds,
        candidates,
        n_components,
        max_folds=solver.max_validation_folds,
        by_redundancy=by_redundancy,
        refit_folds=solver.refit_folds,
    )
    ridges = candidates[validation.best_index]
    refined = solver.refine_coordinates(ridges, validation.pooled_correlation)
    validation = solver.correct_validation(validation, ridges)
    if refined is not solver:
        whitened = refined.folds.whiten_views(for_ridge=bool(for_ridge))
    return CcaModel(refined, solver, whitened, candidates, validation, n_components)


def reduce_views(solver: CcaSolver, n_pcs: Sequence[float | None]) -> CcaSolver:
    """Apply `n_pcs` to every fit. A fraction of the variance is resolved to a count on all rows."""
    if not any(n_pcs):
        return solver
    counts = [int(count) if count and count >= 1 else None for count in n_pcs]
    if counts != list(n_pcs):
        whitened = solver.folds.whiten_views(for_ridge=True)
        totals = solver.compute_total_variances(whitened)
        for view, (fraction, total) in enumerate(zip(n_pcs, totals, strict=True)):
            if fraction and fraction < 1:
                counts[view] = count_pcs_for_variance(whitened.whitenings[view], fraction * total)
    return replace(solver, folds=set_pc_counts(solver.folds, counts))


def _list_relative_ridges(solver: CcaSolver, options: SolverOptions) -> np.ndarray:
    feature_count = sum(
        min(whitening.n_pcs or np.inf, solver.data.views[name].feature_count)
        for name, whitening in zip(solver.view_names, solver.folds.options, strict=True)
    )
    has_enough_rows = solver.data.n_samples >= MIN_ROWS_PER_FEATURE * feature_count
    if "auto" not in options.ridges or has_enough_rows:
        return np.zeros(1)
    return RELATIVE_RIDGES[np.searchsorted(RELATIVE_RIDGES[:-1], solver.min_relative_ridge) :]


def _make_ridge_candidates(
    solver: CcaSolver,
    whitened: WhitenedViews,
    ridges: Sequence[float | str],
    relative_ridges: np.ndarray,
) -> np.ndarray:
    """Return the non-degenerate candidates, with one column per view."""
    names, n_samples = solver.view_names, whitened.n_samples
    for name, rank in zip(names, whitened.ranks, strict=True):
        if not rank:
            raise InputError(
                f"{name} has no variance after the covariates and weights are applied."
            )
    columns = [
        relative_ridges * total / n_samples
        if ridge == "auto"
        else np.full(len(relative_ridges), ridge)
        for ridge, total in zip(ridges, solver.compute_total_variances(whitened), strict=True)
    ]
    candidates, ranks = np.column_stack(columns), solver.get_view_ranks(whitened)
    candidates = candidates[~is_degenerate(candidates, ranks, n_samples)]
    if not len(candidates):
        views = " and ".join(
            f"{name} of rank {rank:,}" for name, rank in zip(names, ranks, strict=True)
        )
        raise InputError(
            f"With ridge=0 the correlation would be 1 for any data: n_samples={n_samples:,} is too "
            f'small for {views}. Use ridge="auto", a positive ridge or fewer features.'
        )
    return candidates
