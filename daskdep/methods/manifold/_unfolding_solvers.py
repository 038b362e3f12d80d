"""The solvers of `unfold`: the exact semidefinite program, and stress minimization in a basis."""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.stats.lbfgs import minimize_lbfgs
from daskdep_workers.execution import identity
from daskdep_workers.kernels.expansion import compute_leading_eigenpairs
from daskdep_workers.kernels.manifold.sdp_solver import RankOneSdp
from daskdep_workers.kernels.manifold.stress import (
    CompactClassObjective,
    ObjectiveMatrix,
    StressLoss,
    apply_laplacian_preconditioner,
)
from daskdep_workers.kernels.neighbor_graph import (
    NeighborGraph,
    compute_geodesic_embedding,
    compute_laplacian_eigenpairs,
)
from daskdep_workers.patterns import run_iterations

type SolverName = Literal["auto", "exact", "basis"]

MAX_AUTO_EXACT_NODES = 400
MAX_AUTO_EXACT_EDGES = 2000
MAX_EXACT_NODES = 1500
MAX_EXACT_EDGES = 6000
MAX_INTERIOR_POINT_STEPS = 80
MAX_STALLED_ERROR = 1e-3
"""An interior-point iteration that stalls within this error counts as converged."""
LAPLACIAN_BASIS_SIZE = 32
MAX_TARGET_BASIS_SIZE = 32
OBJECTIVE_WEIGHT = 0.02
"""As a fraction of the weight at which the stress loss becomes unbounded below."""
VARIANCE_WEIGHT_FRACTION = 0.05
"""Of the objective's weight in a supervised embedding. It unfolds the axes that y leaves free."""
MIN_SINGULAR_VALUE_FRACTION = 1e-8


class Unfolding(NamedTuple):
    coordinates: np.ndarray
    converged: bool


class CompactnessPenalty(NamedTuple):
    """A penalty on the within-class scatter along the first `n_axes` axes."""

    weight: float
    class_features: np.ndarray
    """The target features whose objective is the between-class scatter."""
    n_axes: int

    def penalize_objective(self, objective: ObjectiveMatrix) -> CompactClassObjective:
        gram = objective.target_features.T @ objective.target_features
        weight = self.weight * compute_leading_eigenpairs(gram, 1)[0][0]
        penalty = ObjectiveMatrix(objective.counts, self.class_features * np.sqrt(weight), -weight)
        return CompactClassObjective(objective, penalty, self.n_axes)


def resolve_solver(solver: SolverName, graph: NeighborGraph) -> SolverName:
    n_nodes, n_edges = graph.node_count, len(graph.edges)
    if solver == "exact" and (n_nodes > MAX_EXACT_NODES or n_edges > MAX_EXACT_EDGES):
        raise InputError(
            f'solver="exact" supports up to {MAX_EXACT_NODES:,} distinct rows and '
            f'{MAX_EXACT_EDGES:,} edges; got {n_nodes:,} and {n_edges:,}. Use solver="basis".'
        )
    if solver != "auto":
        return solver
    is_small = n_nodes <= MAX_AUTO_EXACT_NODES and n_edges <= MAX_AUTO_EXACT_EDGES
    return "exact" if is_small else "basis"


def solve_sdp(
    graph: NeighborGraph, objective: ObjectiveMatrix, max_iter: int, tol: float
) -> Unfolding:
    """Solve the semidefinite program over all centered Gram matrices."""
    eigenvalues, eigenvectors = compute_laplacian_eigenpairs(graph, graph.node_count - 1)
    basis, mean_squared_length = (
        eigenvectors / np.sqrt(eigenvalues),
        float(np.mean(graph.lengths**2)),
    )
    matrix = basis.T @ (objective @ basis)
    matrix /= np.linalg.eigvalsh(matrix)[-1]
    program = RankOneSdp(
        graph.build_incidence(), basis, graph.lengths**2 / mean_squared_length, matrix
    )
    solution = run_iterations(
        program.take_step,
        program.make_initial_iterate(),
        name="interior_point",
        max_iter=min(max_iter, MAX_INTERIOR_POINT_STEPS),
        until=lambda iterate: iterate.has_stalled or iterate.error <= tol,
    ).state
    spectrum, axes = np.linalg.eigh(solution.gram)
    coordinates = basis @ (axes * np.sqrt(mean_squared_length * np.maximum(spectrum, 0)))
    max_error = MAX_STALLED_ERROR if solution.has_stalled else tol
    return Unfolding(coordinates, solution.error <= max_error)


def minimize_stress(
    graph: NeighborGraph,
    objective: ObjectiveMatrix,
    penalty: CompactnessPenalty | None,
    n_axes: int,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
) -> Unfolding:
    """Minimize the stress loss within a smooth basis of the graph, then over all coordinates."""
    rms_edge_length = float(np.sqrt(np.mean(graph.lengths**2)))
    basis = _compute_smooth_basis(graph, objective)
    objective = _rescale_objective(objective, basis)
    penalized = penalty.penalize_objective(objective) if penalty else objective
    loss = StressLoss(graph.build_incidence(), graph.lengths / rms_edge_length, penalized)
    absolute_tol = tol * OBJECTIVE_WEIGHT * len(graph.edges)
    minimize = partial(minimize_lbfgs, max_iter=max_iter, tol=absolute_tol)

    geodesic = compute_geodesic_embedding(graph, n_axes) / rms_edge_length
    geodesic = geodesic @ np.linalg.eigh(geodesic.T @ (objective @ geodesic))[1][:, ::-1]
    initial_point = (basis.T @ (graph.build_laplacian() @ geodesic)).ravel()
    coarse = minimize(
        partial(loss.evaluate_coefficients, basis), identity, initial_point, name="basis"
    )

    coordinates = basis @ coarse.state.point.reshape(-1, n_axes)
    coordinates += 1e-2 * rng.standard_normal(coordinates.shape)
    precondition = partial(apply_laplacian_preconditioner, basis, np.bincount(graph.edges.ravel()))
    fine = minimize(loss.evaluate_coordinates, precondition, coordinates.ravel(), name="refine")
    return Unfolding(
        rms_edge_length * fine.state.point.reshape(graph.node_count, -1), fine.converged
    )


def _compute_smooth_basis(graph: NeighborGraph, objective: ObjectiveMatrix) -> np.ndarray:
    """Return B with BᵀLB = I that spans the Laplacian's lowest eigenvectors and L⁻¹F."""
    from scipy.sparse.linalg import LinearOperator, cg

    eigenvalues, eigenvectors = compute_laplacian_eigenpairs(graph, LAPLACIAN_BASIS_SIZE)
    basis = eigenvectors / np.sqrt(eigenvalues)
    if not objective.is_supervised:
        return basis
    laplacian, features = graph.build_laplacian(), objective.target_features
    precondition = partial(apply_laplacian_preconditioner, basis, laplacian.diagonal())
    preconditioner = LinearOperator(laplacian.shape, precondition)
    features = (
        features @ compute_leading_eigenpairs(features.T @ features, MAX_TARGET_BASIS_SIZE)[1]
    )
    smoothed = [
        cg(laplacian, feature, M=preconditioner, rtol=1e-4, maxiter=200)[0]
        for feature in features.T
    ]
    normalized = (vector / np.sqrt(vector @ (laplacian @ vector)) for vector in smoothed)
    basis = np.column_stack([basis, *normalized])
    gram = basis.T @ (laplacian @ basis)
    eigenvalues, eigenvectors = compute_leading_eigenpairs(gram, len(gram))
    return (basis - basis.mean(axis=0)) @ (eigenvectors / np.sqrt(eigenvalues))


def _rescale_objective(objective: ObjectiveMatrix, basis: np.ndarray) -> ObjectiveMatrix:
    """Scale C so that its largest eigenvalue relative to the Laplacian is `OBJECTIVE_WEIGHT`."""

    def compute_spectral_norm(matrix: ObjectiveMatrix) -> float:
        return float(np.linalg.eigvalsh(basis.T @ (matrix @ basis))[-1])

    variance_norm = compute_spectral_norm(ObjectiveMatrix.for_variance(objective.counts))
    if not objective.is_supervised:
        return ObjectiveMatrix.for_variance(objective.counts, OBJECTIVE_WEIGHT / variance_norm)
    scale = np.sqrt(OBJECTIVE_WEIGHT / compute_spectral_norm(objective))
    variance_weight = VARIANCE_WEIGHT_FRACTION * OBJECTIVE_WEIGHT / variance_norm
    return ObjectiveMatrix(objective.counts, objective.target_features * scale, variance_weight)


def rotate_to_leading_axes(coordinates: np.ndarray, objective: ObjectiveMatrix) -> np.ndarray:
    """Center, drop constant axes, and rotate so that the first axes contribute most to tr(ZᵀCZ)."""
    centered = objective.center_coordinates(coordinates)
    weighted = centered * np.sqrt(objective.counts)[:, None]
    _, singular_values, axes = np.linalg.svd(weighted, full_matrices=False)
    is_kept = singular_values > MIN_SINGULAR_VALUE_FRACTION * singular_values[0]
    principal, spectrum = centered @ axes[is_kept].T, singular_values[is_kept] ** 2
    if not objective.is_supervised:
        return principal
    matrix = principal.T @ (objective @ principal)
    variance_weight = VARIANCE_WEIGHT_FRACTION * np.linalg.norm(matrix, 2) / spectrum[0] or 1
    matrix += np.diag(spectrum * variance_weight)
    return principal @ np.linalg.eigh(matrix)[1][:, ::-1]
