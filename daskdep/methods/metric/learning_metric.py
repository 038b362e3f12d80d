"""Pairwise distances in the learning metric (Klami 2008, 6.2.1)."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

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
from daskdep.errors import InputError
from daskdep.methods.metric._density import (
    DENSITY_OUTPUTS,
    compute_mean_fisher,
    estimate_density_bytes,
    fit_density,
    load_mixture,
)
from daskdep.methods.metric._distance_matrices import (
    MAX_COMPLETE_GRAPH_ROWS,
    MAX_EAGER_VALUES,
    GraphDistances,
    LineDistances,
)
from daskdep.methods.metric._examples import make_overlapping_classes
from daskdep.methods.metric._mixture_fitting import Likelihood
from daskdep.methods.metric._model_selection import MAX_CANDIDATE_KERNELS
from daskdep.methods.metric._neighbor_lists import MAX_INDEX_VALUES, NeighborSearch, refine_by_path
from daskdep.methods.metric._supervision import SUPERVISED_INPUTS, load_supervised_data, select_x
from daskdep.methods.metric._tiling import Array, subdivide_blocks
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput
from daskdep.views.labels import is_default_index, make_coordinate
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.fisher import (
    compute_class_probabilities,
    compute_fisher_diagonals,
)
from daskdep_workers.kernels.metric.line_metric import LineMetric
from daskdep_workers.kernels.metric.neighbors import NeighborLists

MAX_MATRIX_ROWS = 200_000
MAX_FLOAT64_ROWS = 1024
"""With more fitted rows than this, distances are computed and stored in float32."""
TARGET_BLOCK_ROWS = 8192

OUTPUTS = DENSITY_OUTPUTS | {
    "distance": Output(("sample", "other"), "Distance in the learning metric", optional=True),
    "neighbors": Output(
        ("sample", "rank"), "Index of a nearest fitted sample", optional=True, holds_indices=True
    ),
    "neighbor_distance": Output(("sample", "rank"), "Distance to the neighbor", optional=True),
    "x/relevance": Output((FEATURES,), "The feature's fraction of the mean trace of J"),
    "x/local_relevance": Output(("sample", FEATURES), "The feature's diagonal entry of J"),
    "y/probability": Output(("sample", "class"), "p(y | x)"),
    "logits": Output(("sample", "kernel"), "The kernel's logit minus the sample's largest logit"),
    "converged": Output((), "Whether the fit of p(y | x) converged"),
}


def _make_example(rng: np.random.Generator) -> Example:
    return Example(make_overlapping_classes(rng), {"n_kernels": 4, "bandwidth": 1.0})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    row_count, n_neighbors = inputs.n_samples, parameters.n_neighbors
    is_graph, batch_rows = parameters.path == "graph", min(row_count, 2048)
    if n_neighbors is None:
        if row_count > MAX_MATRIX_ROWS:
            raise InputError(
                f"A distance matrix supports at most {MAX_MATRIX_ROWS:,} samples; got "
                f"n_samples={row_count:,} ({4e-9 * row_count**2:,.0f} GB). Pass n_neighbors to "
                "compute neighbor lists instead."
            )
        is_eager = not inputs.is_lazy and row_count**2 <= MAX_EAGER_VALUES
        is_complete = row_count <= MAX_COMPLETE_GRAPH_ROWS
        graph_bytes = 32 * row_count**2 if is_complete else 2000 * row_count
        driver_bytes = is_eager * 8 * row_count**2 + is_graph * graph_bytes
        task_bytes = 24 * batch_rows**2
    else:
        list_bytes = 16 * row_count * min(n_neighbors, row_count)
        driver_bytes = 3 * list_bytes * (is_graph or not inputs.is_lazy)
        task_bytes = is_graph * list_bytes + 100 * batch_rows * min(n_neighbors + 200, row_count)
        task_bytes += 8 * min(100 * row_count, MAX_INDEX_VALUES)
    density_bytes = estimate_density_bytes(inputs, parameters.n_kernels)
    advice = "Use fewer features or a smaller n_neighbors"
    return MemoryEstimate(density_bytes + driver_bytes, max(density_bytes, task_bytes), advice)


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    data, mixture = select_x(data), load_mixture(fitted)
    values, result, lazy = _compute_row_outputs(data, mixture), fitted.result, data.is_lazy
    logits, fitted_logits = values["logits"], result["logits"].data
    metric = _make_metric(mixture, fitted.chosen["n_steps"], len(fitted_logits))
    is_graph = fitted.parameters["path"] == "graph"
    if (n_neighbors := fitted.chosen["n_neighbors"]) is not None:
        search = NeighborSearch(metric)
        batches = search.find_by_line(logits, fitted_logits, n_neighbors)
        if is_graph:
            graph = NeighborLists(fitted["neighbors"], fitted["neighbor_distance"])
            batches = refine_by_path(batches, graph)
        values |= search.make_outputs(batches, data.n_samples, n_neighbors, lazy=lazy)
    elif is_graph:
        values["distance"] = GraphDistances(metric).build_cross_matrix(
            logits, fitted_logits, result["distance"].data, lazy=lazy
        )
    else:
        distances = LineDistances(metric)
        values["distance"] = distances.build_cross_matrix(logits, fitted_logits, lazy=lazy)
    coords = {"class": result["y"]["class"].variable}
    if "other" in result.coords:
        coords["other"] = result["other"].variable
    return Fit(data, values, coords=coords)


@method(
    inputs=SUPERVISED_INPUTS,
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
@select_blas_threads(MAX_CANDIDATE_KERNELS)
def learning_metric(
    inputs: AlignedViews,
    *,
    path: Literal["local", "line", "graph"] = "line",
    n_steps: PositiveInt | None = None,
    n_neighbors: PositiveInt | None = None,
    density: Likelihood = "conditional",
    n_kernels: PositiveInt | None = None,
    bandwidth: PositiveFloat | None = None,
    n_bins: PositiveInt | None = None,
) -> Fit:
    """Supervised distances between the rows of x, in the Fisher metric of p(y | x).

    A small step dx has the squared length dxᵀJ(x)dx, where J is the Fisher information matrix of a
    Gaussian mixture estimate of p(y | x) (Klami 2008, section 6.2.1). A distance is the mean of
    both directions. Unlabeled samples are excluded from the estimate, but get distances.

    Parameters
    ----------
    covariates
        Variables whose own prediction of y is the baseline for the held-out gain.
    groups
        Labels of dependent samples, such as donors. Validation folds keep them together.
    path
        "local" evaluates J only at the two endpoints. "line" integrates along the straight line.
        "graph" takes the shortest path whose edges are such lines between samples.
    n_steps
        The number of integration steps along a line. By default 10; for a matrix, 20 or 40 if
        10 steps do not resolve the class boundaries.
    n_neighbors
        Return this many nearest neighbors of each sample instead of a distance matrix.
    density
        Fit the mixture by the conditional likelihood of y given x, or by the joint likelihood
        (mixture discriminant analysis).
    n_kernels
        The number of Gaussians in the mixture. By default it is selected on held-out samples.
    bandwidth
        Their standard deviation, after scaling. By default it is selected on held-out samples.
    n_bins
        The number of quantile bins for a numeric y. By default 6, or fewer below 180 samples.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_iris
    >>> flowers, species = load_iris(return_X_y=True)
    >>> result = daskdep.learning_metric(flowers, species, n_kernels=3, bandwidth=1)
    >>> result["distance"].shape, bool(result["x/relevance"][2:].sum() > 0.8)
    ((150, 150), True)
    """
    supervised = load_supervised_data(inputs, n_bins)
    estimate = fit_density(supervised, density, n_kernels, bandwidth)
    data, mixture = supervised.data.select_views("x"), estimate.mixture
    row_values = _compute_row_outputs(data, mixture)

    n_steps = estimate.choose_step_count(path, n_steps, uses_all_pairs=n_neighbors is None)
    metric = _make_metric(mixture, n_steps, data.n_samples)
    neighbor_count = n_neighbors and min(n_neighbors, data.n_samples - 1)
    distances = _compute_distances(data, metric, row_values["logits"], path, neighbor_count)
    relevance = _compute_relevance(data, mixture)

    notes = []
    if neighbor_count != n_neighbors:
        notes.append(f"n_neighbors={n_neighbors} is capped at {neighbor_count:,} (n_samples - 1).")
    values = {**row_values, **distances, "x/relevance": relevance, "converged": estimate.converged}
    fit = estimate.make_fit(values, {"n_steps": n_steps, "n_neighbors": neighbor_count}, notes)
    if is_default_index(data.labels):
        return fit
    return replace(fit, coords={**fit.coords, "other": make_coordinate("other", data.labels)})


def _make_metric(mixture: ClassMixture, n_steps: int, fitted_row_count: int) -> LineMetric:
    allows_float32 = fitted_row_count > MAX_FLOAT64_ROWS
    return LineMetric(mixture.class_proportions, n_steps, allows_float32)


def _compute_distances(
    data: BlockDataset, metric: LineMetric, logits: Array, path: str, n_neighbors: int | None
) -> dict[str, Array]:
    """Return the neighbor lists, or the distance matrix, of the fitted rows."""
    lazy, seed = data.is_lazy, data.options.seed
    if n_neighbors:
        search = NeighborSearch(metric)
        batches = search.find_among_fitted(logits, n_neighbors, by_path=path == "graph")
        return search.make_outputs(batches, data.n_samples, n_neighbors, lazy=lazy)
    if path == "graph":
        return {"distance": GraphDistances(metric).build_fitted_matrix(logits, seed, lazy=lazy)}
    return {"distance": LineDistances(metric).build_fitted_matrix(logits, lazy=lazy)}


def _compute_relevance(data: BlockDataset, mixture: ClassMixture) -> np.ndarray:
    """Return the diagonal of the mean of J, normalized to sum to 1."""
    diagonal = (
        compute_mean_fisher(data, mixture) @ mixture.coefficients * mixture.coefficients
    ).sum(axis=0)
    diagonal = np.maximum(diagonal, np.finfo(float).tiny)
    return diagonal / diagonal.sum()


def _compute_row_outputs(data: BlockDataset, mixture: ClassMixture) -> dict[str, Array]:
    """The logits have a separate pass, because every tile of distances depends on them."""
    data = subdivide_blocks(data, TARGET_BLOCK_ROWS)
    kernel_count, class_count = mixture.class_proportions.shape
    logit_outputs = {"logits": RowOutput((kernel_count,))}
    local_outputs = {
        "y/probability": RowOutput((class_count,)),
        "x/local_relevance": RowOutput((data.views["x"].feature_count,)),
    }
    logits = data.map_rows(partial(_compute_logits, mixture), logit_outputs, name="logits")
    compute_local = partial(_compute_local_outputs, mixture)
    return logits | data.map_rows(compute_local, local_outputs, name="relevance")


def _compute_logits(mixture: ClassMixture, rows: RowBlock) -> dict[str, np.ndarray]:
    return {"logits": mixture.compute_logits(rows["x"])}


def _compute_local_outputs(mixture: ClassMixture, rows: RowBlock) -> dict[str, np.ndarray]:
    logits, proportions = mixture.compute_logits(rows["x"]), mixture.class_proportions
    return {
        "y/probability": compute_class_probabilities(logits, proportions),
        "x/local_relevance": compute_fisher_diagonals(logits, proportions, mixture.coefficients),
    }
