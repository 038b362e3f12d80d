"""Maximum variance unfolding, optionally supervised by side information (colored MVU, MUHSIC)."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from daskdep.contract import (
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.manifold._unfolding_problem import (
    MAX_INTRINSIC_DIMENSION,
    DistanceConstraints,
    build_compactness_penalty,
    build_constraints,
    build_objective,
    collect_graph_notes,
    estimate_intrinsic_dimension,
)
from daskdep.methods.manifold._unfolding_solvers import (
    LAPLACIAN_BASIS_SIZE,
    MAX_AUTO_EXACT_EDGES,
    MAX_EXACT_EDGES,
    minimize_stress,
    resolve_solver,
    rotate_to_leading_axes,
    solve_sdp,
)
from daskdep.stats.kernel_approximation import (
    KERNEL_OUTPUTS,
    Bandwidth,
    KernelOrMatrix,
    make_kernel_outputs,
    scan_and_fit_kernels,
)
from daskdep.stats.linear import compute_signs
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput, ViewSpec
from daskdep_workers.kernels.gram import Kernel, compute_squared_norms
from daskdep_workers.kernels.manifold.interpolation import LandmarkInterpolator
from daskdep_workers.kernels.manifold.stress import ObjectiveMatrix
from daskdep_workers.kernels.neighbor_graph import MAX_NEIGHBORS
from daskdep_workers.kernels.seeding import draw_subsample, make_generator

MIN_AUTO_LANDMARKS = 2048
MAX_AUTO_LANDMARKS = 20_000
MAX_AUTO_LANDMARK_BYTES = 48 * 2**20
MAX_LANDMARKS = 500_000
INTERPOLATION_NEIGHBORS = 12

OUTPUTS = {
    "embedding": Output(("sample", "component"), "The first n_components axes of the solution"),
    "coordinates": Output(("sample", "axis"), "The solution Z, with all of its axes"),
    "eigenvalue": Output(("axis",), "Sum of squares along the axis"),
    "objective": Output((), "tr(HKH ZZᵀ), where K is the kernel of y, or the identity"),
    "violation": Output((), "Relative L2 error of the squared edge lengths"),
    "max_violation": Output((), "Largest error of a squared edge length, divided by their mean"),
    "edges": Output(
        ("edge", "end"), "Indices of two samples whose distance is preserved", holds_indices=True
    ),
    "converged": Output((), "Whether the solver reached tol"),
    **KERNEL_OUTPUTS,
}


def _make_example(rng: np.random.Generator) -> Example:
    angle = np.linspace(0, 4, 50)
    x = np.column_stack([np.cos(angle), np.sin(angle), 0.1 * rng.standard_normal((50, 3))])
    return Example({"x": x}, {"n_neighbors": 3, "scale": False})


def _choose_landmark_count(inputs: AlignedViews, n_landmarks: int | None) -> int:
    max_count = MAX_AUTO_LANDMARK_BYTES // (8 * inputs.feature_counts["x"])
    default = max(min(max_count, MAX_AUTO_LANDMARKS), MIN_AUTO_LANDMARKS)
    return min(n_landmarks or default, inputs.n_samples)


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    n_nodes = _choose_landmark_count(inputs, parameters.n_landmarks)
    feature_count, n_axes = sum(inputs.feature_counts.values()), MAX_INTRINSIC_DIMENSION
    n_edges = n_nodes * min(parameters.n_neighbors or MAX_NEIGHBORS, n_nodes)
    max_sdp_edges = MAX_EXACT_EDGES if parameters.solver == "exact" else MAX_AUTO_EXACT_EDGES
    node_values = n_nodes * (6 * feature_count + 6 * LAPLACIAN_BASIS_SIZE + 24 * n_axes)
    block_rows = int(np.diff(inputs.block_offsets).max())
    return MemoryEstimate(
        driver=8 * (node_values + 2 * n_axes * n_edges + 4 * min(n_edges, max_sdp_edges) ** 2),
        task=8 * (n_nodes * (2 * feature_count + 128) + 3 * n_axes * block_rows),
        advice="Use fewer n_landmarks or n_neighbors, or the leading principal components of x",
    )


@method(
    inputs=[ViewSpec("x"), ViewSpec("y", kind="target", is_optional=True)],
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
)
def unfold(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt = 2,
    n_neighbors: PositiveInt | None = None,
    n_landmarks: Annotated[PositiveInt, Field(ge=3, le=MAX_LANDMARKS)] | None = None,
    kernel: KernelOrMatrix = "auto",
    bandwidth: Bandwidth = "median",
    degree: PositiveInt = 2,
    compactness: NonNegativeFloat = 2.0,
    solver: Literal["auto", "exact", "basis"] = "auto",
    max_iter: PositiveInt = 1000,
    tol: PositiveFloat = 1e-6,
) -> Fit:
    """Embed x to maximize its variance, or its dependence on y, while preserving local distances.

    It maximizes tr(HKH ZZᵀ) over coordinates Z in which each sample's distances to its nearest
    neighbors equal those in x. K is the kernel of y, or the identity if y is not given.

    Parameters
    ----------
    n_components
        The dimension of the embedding.
    n_neighbors
        The number of neighbors whose distances each sample preserves. By default 8, or fewer if
        one more would create a short circuit.
    n_landmarks
        The maximum number of rows to solve for. If x has more, `n_landmarks` are drawn at random
        and the rest are interpolated from their nearest landmarks. By default 20,000, or fewer
        with more than 300 features.
    kernel
        The kernel of y. "auto" is delta for class labels and Gaussian for numbers.
    bandwidth
        The bandwidth of a Gaussian, Laplace or polynomial kernel of y, after scaling.
    degree
        The degree of the polynomial kernel.
    compactness
        For class labels with the "basis" solver: the weight of a penalty on the within-class
        scatter, which trades a little of the objective for separation. 0 disables it.
    solver
        "exact" solves the semidefinite program. "basis" penalizes errors in the edge lengths, first
        in a basis of Laplacian eigenvectors and then without it. "auto" is "exact" up to 400
        distinct rows and 2,000 edges.
    max_iter
        The maximum number of iterations in each stage of the solver.
    tol
        The relative duality gap, or the relative improvement per step, at which the solver stops.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> angle = np.linspace(0, 5, 40)
    >>> arc = np.column_stack([np.cos(angle), np.sin(angle)])
    >>> line = daskdep.unfold(arc, n_neighbors=1, scale=False)["embedding"][:, 0]
    >>> round(float(line.max() - line.min()), 1)
    5.0
    """
    data, kernels = _scan_inputs(inputs, kernel, bandwidth, degree)
    n_landmarks, seed = _choose_landmark_count(inputs, n_landmarks), data.options.seed
    is_sampled = n_landmarks < data.n_samples
    rows = data.load_rows(draw_subsample(data.n_samples, n_landmarks, seed) if is_sampled else None)

    constraints = build_constraints(rows["x"], n_neighbors)
    objective = build_objective(data, rows, kernels.get("y"), constraints.node_indices)
    solver = resolve_solver(solver, constraints.graph)
    if solver == "exact":
        unfolding = solve_sdp(constraints.graph, objective, max_iter, tol)
    else:
        n_axes = max(n_components, estimate_intrinsic_dimension(constraints)) + 1
        penalty = build_compactness_penalty(data, rows, objective, compactness, n_components)
        rng = make_generator(seed, "unfold")
        unfolding = minimize_stress(
            constraints.graph, objective, penalty, n_axes, max_iter, tol, rng
        )
    coordinates = rotate_to_leading_axes(unfolding.coordinates, objective)
    coordinates *= compute_signs(coordinates)

    values, chosen = make_kernel_outputs(kernels)
    values |= _compute_diagnostics(coordinates, constraints, objective, rows.indices)
    values["converged"], notes = unfolding.converged, []
    if is_sampled:
        interpolator = LandmarkInterpolator(
            constraints.points, coordinates, INTERPOLATION_NEIGHBORS
        )
        values |= _interpolate_samples(data, interpolator, n_components)
        notes.append(
            f"The embedding was solved for {n_landmarks:,} landmarks, to which edges, objective "
            "and violation refer. The other rows were interpolated from them."
        )
    else:
        values |= _make_embedding_outputs(coordinates[constraints.node_indices], n_components)
    chosen |= {
        "n_neighbors": constraints.n_neighbors,
        "solver": solver,
        "n_pieces": constraints.n_connected_components,
        "n_landmarks": len(rows),
    }
    return Fit(data, values, chosen, notes + collect_graph_notes(constraints))


def _scan_inputs(
    inputs: AlignedViews, kernel: KernelOrMatrix, bandwidth: Bandwidth, degree: int
) -> tuple[BlockDataset, dict[str, Kernel]]:
    if "y" in inputs.views:
        return scan_and_fit_kernels(inputs, kernel, bandwidth, degree, views=["y"])
    if (kernel, bandwidth) != ("auto", "median"):
        raise InputError("kernel and bandwidth apply to y, which is not given.")
    return inputs.scan(), {}


def _compute_diagnostics(
    coordinates: np.ndarray,
    constraints: DistanceConstraints,
    objective: ObjectiveMatrix,
    sample_indices: np.ndarray,
) -> dict[str, ArrayLike]:
    graph, squared_lengths = constraints.graph, constraints.graph.lengths**2
    errors = compute_squared_norms(graph.build_incidence() @ coordinates) - squared_lengths
    first_rows = np.unique(constraints.node_indices, return_index=True)[1]
    return {
        "eigenvalue": objective.counts @ coordinates**2,
        "objective": np.vdot(coordinates, objective @ coordinates),
        "violation": np.linalg.norm(errors) / np.linalg.norm(squared_lengths),
        "max_violation": np.abs(errors).max() / squared_lengths.mean(),
        "edges": sample_indices[first_rows][graph.edges],
    }


def _make_embedding_outputs(coordinates: np.ndarray, n_components: int) -> dict[str, np.ndarray]:
    """The embedding is padded with zeros if the solution has fewer than `n_components` axes."""
    padded = np.pad(coordinates[:, :n_components], ((0, 0), (0, n_components)))
    return {"embedding": padded[:, :n_components], "coordinates": coordinates}


def _interpolate_samples(
    data: BlockDataset, interpolator: LandmarkInterpolator, n_components: int
) -> Mapping[str, ArrayLike]:
    outputs = {
        "embedding": RowOutput((n_components,)),
        "coordinates": RowOutput(interpolator.coordinates.shape[1:]),
    }
    interpolate = partial(_interpolate_block, interpolator, n_components)
    return data.select_views("x").map_rows(interpolate, outputs, name="embed")


def _interpolate_block(
    interpolator: LandmarkInterpolator, n_components: int, rows: RowBlock
) -> dict[str, np.ndarray]:
    return _make_embedding_outputs(interpolator(rows["x"]), n_components)
