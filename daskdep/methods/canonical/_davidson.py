"""Block Davidson iteration for CCA, with one pass over the data per step.

It starts from random directions. Each pass multiplies the newest directions by the covariances,
the problem is solved in the subspace, and the preconditioned residuals are the next directions.
The leading principal components are added too, because they accelerate convergence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._eigenproblem import (
    WhitenedViews,
    count_pcs_for_variance,
    solve_eigenproblem,
)
from daskdep.methods.canonical._solver import MIN_ROWS_PER_FEATURE, SolverOptions
from daskdep.methods.canonical._subspace import Subspace
from daskdep.stats.folds import COVARIATES, get_sample_weights, list_views_with_covariates
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.canonical.weighted import ProjectionSums, compute_projection_sums
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_iterations

MAX_UNREDUCED_FEATURES = 64
"""A view with at most this many features starts with the identity as its basis."""
INITIAL_DIRECTIONS = 32
MAX_KRYLOV_DIRECTIONS = 48
"""Per view and pass."""
OVERSAMPLING = 6
"""Components that are tracked beyond the requested ones."""
MAX_SUBSPACE_DIMENSION = 400
"""Per view, unless `n_pcs` or `n_components` requires more."""

type RowFilter = Callable[[RowBlock], np.ndarray]
"""Returns a mask of the rows to use."""


class DavidsonState(NamedTuple):
    subspace: Subspace
    next_directions: list[np.ndarray]
    eigenvalues: np.ndarray
    previous_eigenvalues: np.ndarray
    stable_pass_count: int
    """The number of consecutive passes in which no dominant principal direction was missing."""

    @property
    def eigenvalue_changes(self) -> np.ndarray:
        return np.abs(self.eigenvalues - self.previous_eigenvalues)


@dataclass(frozen=True)
class BlockDavidsonSolver:
    data: BlockDataset
    options: SolverOptions
    feature_weights: list[np.ndarray | None]
    variances: list[np.ndarray]

    @property
    def total_variances(self) -> list[float]:
        return [float(self._weight_variances(view).sum()) for view in range(len(self.variances))]

    def initialize_state(self) -> DavidsonState:
        """Draw random directions for each wide view, and use all directions of a narrow one."""
        directions = []
        for view, name in enumerate(list_views_with_covariates(self.data)):
            feature_count = self.data.views[name].feature_count
            count = INITIAL_DIRECTIONS + int(name != COVARIATES and (self.options.n_pcs[view] or 0))
            if name == COVARIATES or feature_count <= max(MAX_UNREDUCED_FEATURES, count):
                directions.append(np.eye(feature_count))
            else:
                rng = make_generator(self.data.options.seed, "sketch", view)
                count = max(count, self.options.n_components + OVERSAMPLING)
                directions.append(rng.standard_normal((feature_count, count)))
        subspace = Subspace.create_empty(list(map(len, directions)), self.feature_weights)
        directions = subspace.orthonormalize_directions(directions)
        return DavidsonState(subspace, directions, np.zeros(1), np.zeros(1), 0)

    def expand_subspace(
        self,
        state: DavidsonState,
        blocks: BlockCollection[RowBlock],
        *,
        until: Callable[[DavidsonState], bool],
        name: str,
        ridges: np.ndarray | None = None,
        row_filter: RowFilter | None = None,
    ) -> tuple[Subspace, bool]:
        """Iterate over `blocks`; return the subspace and whether the iteration converged."""
        names = list_views_with_covariates(self.data)

        def take_step(state: DavidsonState) -> DavidsonState:
            weights = state.subspace.to_weights(state.next_directions)
            summarize = partial(_sum_projections, names, weights, row_filter)
            sums = blocks.reduce(summarize, name=f"{name}_pass")
            subspace = state.subspace.add_directions(state.next_directions, sums)
            return self.solve_in_subspace(subspace, ridges, state)

        def is_finished(state: DavidsonState) -> bool:
            return until(state) or not any(map(np.size, state.next_directions))

        result = run_iterations(
            take_step, state, name=name, max_iter=self.options.max_iter, until=is_finished
        )
        subspace = result.state.subspace
        return subspace, result.converged and (until(result.state) or not self._is_full(subspace))

    def solve_in_subspace(
        self, subspace: Subspace, ridges: np.ndarray | None, previous: DavidsonState | None = None
    ) -> DavidsonState:
        """Solve the projected problem, and choose the directions for the next pass."""
        ridges = self.estimate_ridges(subspace) if ridges is None else ridges
        n_components = self.options.n_components
        unreduced = subspace.to_folds().whiten_views(for_ridge=True)
        pc_counts = [self._estimate_pc_count(unreduced, view) for view in range(len(ridges))]
        whitened = subspace.to_folds(pc_counts).whiten_views(for_ridge=True)
        solution = solve_eigenproblem(whitened, ridges[None], n_components + OVERSAMPLING)
        eigenvalues = solution.eigenvalues[0]
        eigenvectors = [
            (weights * scales)[0]
            for weights, scales in zip(solution.weights, solution.eigenvector_scales, strict=True)
        ]
        directions, stable_pass_count = [], previous.stable_pass_count + 1 if previous else 0
        for view, (basis, squared_norms) in enumerate(unreduced.whitenings):
            if pc_count := pc_counts[view]:
                principal_axes = basis[:, np.argsort(squared_norms)[: pc_count + OVERSAMPLING]]
                candidates = subspace.multiply_covariance(view, view, principal_axes)
            else:
                residuals = subspace.compute_residuals(
                    view, eigenvectors, eigenvalues, ridges[view]
                )
                diagonal = self._weight_variances(view)[:, None] + ridges[view]
                dominant = self._find_dominant_directions(subspace, view, ridges[view])
                candidates = np.hstack([residuals / np.where(diagonal > 0, diagonal, 1), dominant])
                stable_pass_count = 0 if dominant.size else stable_pass_count
            capacity = max(self._get_max_dimension(view) - subspace.bases[view].shape[1], 0)
            directions.append(candidates[:, :capacity])
        directions += [basis[:, :0] for basis in subspace.bases[len(ridges) :]]
        return DavidsonState(
            subspace,
            subspace.orthonormalize_directions(directions),
            eigenvalues[:n_components],
            previous.eigenvalues if previous else np.zeros(1),
            stable_pass_count,
        )

    def estimate_ridges(self, subspace: Subspace) -> np.ndarray:
        """Resolve "auto" before validation, as the variance that sampling adds to the noise."""
        n_samples, feature_counts = self.data.n_samples, list(map(len, self.variances))
        needs_ridge = n_samples < MIN_ROWS_PER_FEATURE * sum(feature_counts)
        estimates = [
            self._estimate_noise_variance(subspace, view) * count / n_samples if needs_ridge else 0
            for view, count in enumerate(feature_counts)
        ]
        pairs = zip(self.options.ridges, estimates, strict=True)
        return np.array(
            [estimate if ridge == "auto" else ridge for ridge, estimate in pairs], float
        )

    def _estimate_noise_variance(self, subspace: Subspace, view: int) -> float:
        """Return the mean variance of the directions outside the subspace."""
        feature_count, dimension = subspace.bases[view].shape
        remaining = max(self.total_variances[view] - subspace.compute_captured_variance(view), 0)
        return remaining / max(feature_count - dimension, 1)

    def _find_dominant_directions(self, subspace: Subspace, view: int, ridge: float) -> np.ndarray:
        """Return directions outside the subspace whose variance exceeds the noise eigenvalues."""
        marchenko_pastur_edge = (1 + np.sqrt(len(subspace.bases[view]) / subspace.row_count)) ** 2
        threshold = self._estimate_noise_variance(subspace, view) * marchenko_pastur_edge + ridge
        return subspace.find_krylov_directions(view, threshold)[:, :MAX_KRYLOV_DIRECTIONS]

    def _get_max_dimension(self, view: int) -> int:
        requested = int(self.options.n_pcs[view] or self.options.n_components)
        return max(MAX_SUBSPACE_DIMENSION, 6 * requested)

    def _is_full(self, subspace: Subspace) -> bool:
        return any(
            len(basis) > basis.shape[1] >= self._get_max_dimension(view)
            for view, basis in enumerate(subspace.bases[: subspace.view_count])
        )

    def _estimate_pc_count(self, unreduced: WhitenedViews, view: int) -> int | None:
        """Resolve `n_pcs` from the principal components that the subspace contains so far."""
        n_pcs = self.options.n_pcs[view]
        if n_pcs is None or n_pcs >= 1:
            return None if n_pcs is None else int(n_pcs)
        variance = n_pcs * self.total_variances[view]
        return count_pcs_for_variance(unreduced.whitenings[view], variance)

    def _weight_variances(self, view: int) -> np.ndarray:
        weights = self.feature_weights[view]
        return self.variances[view] * (1 if weights is None else weights**2)


def _sum_projections(
    names: Sequence[str],
    weights: Sequence[np.ndarray],
    row_filter: RowFilter | None,
    rows: RowBlock,
) -> ProjectionSums:
    sample_weights = get_sample_weights(rows) * (1 if row_filter is None else row_filter(rows))
    return compute_projection_sums([rows[name] for name in names], weights, sample_weights)[0]
