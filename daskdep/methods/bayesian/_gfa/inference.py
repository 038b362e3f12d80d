"""Coordinate ascent on the evidence lower bound, with a linear transformation of the factors.

Alternating between factors and loadings rotates them very slowly, because the likelihood does not
depend on the rotation. As in Luttinen and Ilin (2010) and Virtanen et al. (2012), each iteration
therefore also maximizes the bound over x → Rx, which needs only the statistics of the last pass.
"""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from daskdep.methods.bayesian._gfa.batches import BatchCollection, sum_batches
from daskdep.methods.bayesian._gfa.loadings import (
    SlabPrior,
    ViewConstants,
    ViewPosterior,
    ViewUpdate,
    compute_view_bound,
    update_view,
)
from daskdep_workers.kernels.bayesian.gfa_factors import Statistics, ViewStatistics, summarize_batch
from daskdep_workers.patterns import IterationResult, run_iterations

MAX_NEWTON_STEPS = 3
MAX_ANGLE = 0.5
"""The largest spectral norm of a Newton step, in radians."""
MIN_RELATIVE_CURVATURE = 0.02
"""Two factors with Gaussian loadings in the same views have a rotation without curvature."""
BACKTRACKING_FACTOR = 0.3
NEWTON_TOLERANCE_FACTOR = 10
"""Smaller gains, relative to `tol`, are left to the next iteration."""


class FitState(NamedTuple):
    views: list[ViewPosterior]
    statistics: Statistics
    bound: float
    is_converged: bool = False

    @property
    def factor_count(self) -> int:
        return len(self.views[0].inclusion)


@dataclass(frozen=True)
class BoundOptimizer:
    batches: BatchCollection
    constants: list[ViewConstants]
    tol: float
    """The increase of the bound per observed value below which the fit has converged."""

    @property
    def min_gain(self) -> float:
        return self.tol * sum(view.counts.sum() for view in self.constants)

    def run_pass(self, views: list[ViewPosterior]) -> FitState:
        """Update the factors."""
        summarize = partial(summarize_batch, [view.parameters for view in views])
        statistics = sum_batches(self.batches, summarize, name="factors")
        bounds = map(compute_view_bound, views, statistics.views, self.constants)
        return _make_state(views, statistics, sum(bounds))

    def maximize_bound(self, state: FitState, max_iter: int) -> IterationResult[FitState]:
        return run_iterations(
            self.take_step,
            state,
            name="iterate",
            max_iter=max_iter,
            objective=attrgetter("bound"),
            until=attrgetter("is_converged"),
        )

    def take_step(self, state: FitState) -> FitState:
        """Run one iteration. Once it gains less than `tol`, try to remove a factor."""
        updated = self.run_pass(self.update_loadings(state))
        if updated.bound - state.bound >= self.min_gain:
            return updated
        # Under a logistic likelihood the factors are optimal only within a tolerance.
        best = updated if updated.bound >= state.bound else state
        if best.factor_count:
            reduced = self._remove_weakest_factor(best)
            if reduced.bound >= best.bound:
                return reduced
        return best._replace(is_converged=True)

    def sweep_views(
        self, views: list[ViewPosterior], statistics: Statistics, *, activates: bool = True
    ) -> tuple[FitState, list[ViewUpdate]]:
        update = partial(update_view, activates=activates)
        updates = list(map(update, views, statistics.views, self.constants))
        views, bounds = [item.view for item in updates], [item.bound for item in updates]
        return _make_state(views, statistics, sum(bounds)), updates

    def update_loadings(self, state: FitState) -> list[ViewPosterior]:
        """Update the loadings, then take the Newton steps in R that increase the bound."""
        state, updates = self.sweep_views(state.views, state.statistics)
        length = 1.0
        for _ in range(MAX_NEWTON_STEPS if state.factor_count else 0):
            transformed = transform_factors(state, _propose_transformation(state, updates, length))
            proposal, proposed_updates = self.sweep_views(*transformed, activates=False)
            gain = proposal.bound - state.bound
            if gain > 0:
                state, updates = proposal, proposed_updates
            else:
                length *= BACKTRACKING_FACTOR
            if abs(gain) < NEWTON_TOLERANCE_FACTOR * self.min_gain:
                break
        return _remove_inactive_factors(state).views

    def _remove_weakest_factor(self, state: FitState) -> FitState:
        """Refit without the factor that the data determines least, which EM would only shrink."""
        signal = compute_factor_signals(state).sum(axis=0)
        reduced = _select_factors(state, np.arange(state.factor_count) != np.argmin(signal))
        reduced = self.run_pass(self.sweep_views(reduced.views, reduced.statistics)[0].views)
        return self.run_pass(self.update_loadings(reduced))


def _make_state(views: list[ViewPosterior], statistics: Statistics, view_bounds: float) -> FitState:
    """Subtract the factors' divergence from their prior."""
    count = len(views[0].inclusion)
    squares = statistics.gram.diagonal()[:count].sum()
    divergence = (squares - statistics.n_samples * count - statistics.log_determinant) / 2
    return FitState(views, statistics, float(view_bounds - divergence))


def compute_factor_signals(state: FitState) -> np.ndarray:
    """Return the weighted, whitened sum of squares that each factor explains: (views, factors)."""
    signals = []
    for view, statistics in zip(state.views, state.statistics.views, strict=True):
        parameters = view.parameters
        squares = parameters.mean**2 * statistics.gram.diagonal().T
        signals.append(
            parameters.weight * squares[: state.factor_count] @ parameters.noise_precision
        )
    return np.array(signals)


def _propose_transformation(
    state: FitState, updates: list[ViewUpdate], length: float
) -> np.ndarray:
    """Return R, which mixes the factors, removes their regression on the design and scales them."""
    count, gram = state.factor_count, state.statistics.gram
    regression = np.linalg.lstsq(gram[count:, count:], gram[count:, :count], rcond=1e-10)[0].T
    residualize = np.hstack([np.eye(count), -length * regression])
    residual_gram = residualize @ gram @ residualize.T
    step = _compute_newton_step(state, updates, residual_gram)
    step *= length * MAX_ANGLE / max(np.linalg.norm(step, 2), MAX_ANGLE)
    transformation, mixing = np.eye(len(gram)), np.eye(count) + step
    variances = np.vecdot(mixing @ residual_gram, mixing) / state.statistics.n_samples
    transformation[:count] = mixing @ residualize / np.sqrt(variances)[:, None]
    return transformation


def _compute_newton_step(
    state: FitState, updates: list[ViewUpdate], gram: np.ndarray
) -> np.ndarray:
    """Return E for z → (I + E)z, with the loadings' posterior optimized out.

    As in ICA (Ablin, Cardoso and Gramfort 2018), the Hessian is approximated by the 2 × 2 blocks
    that couple E[j, k] with E[k, j].
    """
    count, n_samples = state.factor_count, state.statistics.n_samples
    gradient, curvature, dof = -gram, np.zeros_like(gram), np.zeros(count)
    for (view, _, slope, loading_curvature), statistics in zip(
        updates, state.statistics.views, strict=True
    ):
        mean = view.parameters.mean[:count]
        weights = view.parameters.variance[:count] * view.parameters.noise_precision
        if statistics.gram.shape[2] == 1:
            weights = weights.sum(axis=1, keepdims=True)
        variance_gradient = np.matvec(statistics.gram[:count, :count], weights)
        weight = view.parameters.weight
        gradient += weight * (mean @ slope.T - variance_gradient)
        curvature += weight * (mean**2 @ loading_curvature.T)
        dof += weight * variance_gradient.diagonal()
    curvature += n_samples + dof[:, None]
    coupling = n_samples + dof + dof[:, None]
    half_difference = (curvature - curvature.T) / 2
    smaller_eigenvalue = (curvature + curvature.T) / 2 - np.hypot(half_difference, coupling)
    curvature += np.maximum(MIN_RELATIVE_CURVATURE * coupling - smaller_eigenvalue, 0)
    step = (curvature.T * gradient - coupling * gradient.T) / (
        curvature * curvature.T - coupling**2
    )
    np.fill_diagonal(step, 0)
    return step


def transform_factors(
    state: FitState, transformation: np.ndarray
) -> tuple[list[ViewPosterior], Statistics]:
    """Return the statistics of Rx, and loadings with the same predictor to start a sweep from."""
    inverse, statistics = np.linalg.inv(transformation).T, state.statistics
    scales = inverse[: state.factor_count, : state.factor_count] ** 2
    views = [
        view._replace(
            parameters=view.parameters._replace(mean=inverse @ view.parameters.mean),
            prior=view.prior._replace(variance=scales @ view.prior.variance),
        )
        for view in state.views
    ]
    log_jacobian = statistics.n_samples * np.linalg.slogdet(transformation).logabsdet
    transformed = _map_statistics(statistics, transformation)
    return views, transformed._replace(
        log_determinant=statistics.log_determinant + 2 * log_jacobian
    )


def _map_statistics(statistics: Statistics, matrix: np.ndarray) -> Statistics:
    views = [
        ViewStatistics(matrix @ np.tensordot(matrix, gram, 1), matrix @ cross, constant)
        for gram, cross, constant in statistics.views
    ]
    return statistics._replace(views=views, gram=matrix @ statistics.gram @ matrix.T)


def _remove_inactive_factors(state: FitState) -> FitState:
    is_active = np.any([view.is_active for view in state.views], axis=0)
    return state if is_active.all() else _select_factors(state, is_active)


def _select_factors(state: FitState, is_kept: np.ndarray) -> FitState:
    """The bound of the returned state is not valid until the next pass."""
    size = len(state.statistics.gram)
    regressors = np.r_[np.flatnonzero(is_kept), len(is_kept) : size]
    views = [
        view._replace(
            parameters=view.parameters._replace(
                mean=view.parameters.mean[regressors], variance=view.parameters.variance[regressors]
            ),
            prior=SlabPrior._make(values[is_kept] for values in view.prior),
            inclusion=view.inclusion[is_kept],
            divergences=view.divergences[regressors],
        )
        for view in state.views
    ]
    return FitState(views, _map_statistics(state.statistics, np.eye(size)[regressors]), -np.inf)
