"""Sammon's mapping, in the Euclidean or the learning metric (Klami 2008, 6.2.1)."""

from functools import partial
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.metric._density import (
    DENSITY_OUTPUTS,
    estimate_density_bytes,
    fit_metric_space,
    load_mixture,
)
from daskdep.methods.metric._examples import make_overlapping_classes
from daskdep.methods.metric._landmarks import (
    BATCH_ROWS,
    MAX_ALL_LANDMARK_ROWS,
    LandmarkEmbedder,
    SammonMetric,
)
from daskdep.methods.metric._mixture_fitting import Likelihood
from daskdep.methods.metric._model_selection import MAX_CANDIDATE_KERNELS
from daskdep.methods.metric._supervision import (
    OPTIONALLY_SUPERVISED_INPUTS,
    quantize_rows,
    select_x,
)
from daskdep.methods.metric._tiling import Array
from daskdep.stats.lbfgs import LbfgsState, minimize_lbfgs
from daskdep.stats.linear import compute_signs
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.compiled import COMPILER_BYTES
from daskdep_workers.kernels.metric.stress import (
    DUPLICATE_TOLERANCE,
    SammonStress,
    compute_classical_mds,
)
from daskdep_workers.kernels.seeding import draw_subsample, make_generator
from daskdep_workers.patterns import IterationResult

DEFAULT_LANDMARK_COUNT = 1000
MAX_STRESS_ROWS = 4000
"""If not all samples are landmarks, the stress is computed on a subsample of this size."""
MAX_DEFAULT_RESTARTS = 8
MAX_RESTART_PAIRS = 400_000
"""The default `n_restarts` keeps n_restarts × n_landmarks² within this."""

OUTPUTS = DENSITY_OUTPUTS | {
    "embedding": Output(("sample", "component"), "Coordinates in the embedding"),
    "stress": Output((), "Σ (d - o)² / d divided by Σ d"),
    "converged": Output((), "Whether the minimization of the landmarks' stress converged"),
    "x/landmarks": Output(("landmark", FEATURES), "A landmark, centered and scaled"),
    "landmark_embedding": Output(("landmark", "component"), "Coordinates of the landmark"),
}


def _make_example(rng: np.random.Generator) -> Example:
    parameters = {"n_kernels": 4, "bandwidth": 1.0, "n_landmarks": 60, "n_restarts": 1}
    return Example(make_overlapping_classes(rng), parameters)


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    landmark_count = _choose_landmark_count(inputs.n_samples, parameters.n_landmarks)
    feature_count, stress_rows = inputs.feature_counts["x"], min(inputs.n_samples, MAX_STRESS_ROWS)
    density_bytes = estimate_density_bytes(inputs, parameters.n_kernels)
    row_bytes = 8 * feature_count * (3 * landmark_count + 2 * stress_rows)
    path_bytes = 8 * landmark_count**2 * (parameters.path == "graph")
    task_bytes = 8 * landmark_count * (feature_count + 4 * BATCH_ROWS) + path_bytes
    driver_bytes = COMPILER_BYTES + row_bytes + max(density_bytes, 32 * landmark_count**2)
    return MemoryEstimate(driver_bytes, max(density_bytes, task_bytes), "Use fewer landmarks")


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    data, metric = select_x(data), SammonMetric()
    if "y" in fitted.views:
        is_graph = fitted.parameters["path"] == "graph"
        metric = SammonMetric(load_mixture(fitted), fitted.chosen["n_steps"], is_graph)
    embedder = LandmarkEmbedder.from_landmarks(
        metric,
        fitted["x/landmarks"],
        fitted["landmark_embedding"],
        fitted.chosen["least_distance"],
        fitted.result.attrs["n_samples"],
    )
    return Fit(data, embedder.embed_dataset(data))


@method(
    inputs=OPTIONALLY_SUPERVISED_INPUTS,
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
@select_blas_threads(MAX_CANDIDATE_KERNELS)
def sammon(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt = 2,
    n_landmarks: PositiveInt | None = None,
    n_restarts: PositiveInt | None = None,
    max_iter: PositiveInt = 500,
    tol: NonNegativeFloat = 1e-8,
    path: Literal["local", "line", "graph"] = "line",
    n_steps: PositiveInt | None = None,
    density: Likelihood = "conditional",
    n_kernels: PositiveInt | None = None,
    bandwidth: PositiveFloat | None = None,
    n_bins: PositiveInt | None = None,
) -> Fit:
    """Sammon's mapping: an embedding that preserves distances, with most weight on short ones.

    It minimizes Σ (d - o)² / d over all pairs, where o is the distance in the embedding. Without y,
    d is Euclidean. With y it is the distance of `learning_metric` (Klami 2008, section 6.2.1).

    Parameters
    ----------
    covariates
        With y: variables whose own prediction of y is the baseline for the held-out gain.
    groups
        With y: labels of dependent samples, such as donors. Validation folds keep them together.
    n_components
        The dimension of the embedding.
    n_landmarks
        The number of samples that are embedded jointly. The others are embedded against them. By
        default all samples if there are at most 2,500, and otherwise 1,000.
    n_restarts
        The number of initializations: classical MDS, then randomly perturbed copies of it. By
        default 8 for few landmarks, decreasing to 1 from about 450 landmarks.
    max_iter
        The maximum number of iterations for each initialization.
    tol
        Stop when an iteration reduces the stress by less than this fraction of its initial value.
    path
        With y: "local", "line" or "graph", as in `learning_metric`. The nodes of the graph are the
        landmarks.
    n_steps
        With y: the number of integration steps along a line. By default as in `learning_metric`,
        but 10 if samples are embedded by their line distances to landmarks.
    density
        With y: fit p(y | x) by the "conditional" or the "joint" likelihood.
    n_kernels
        With y: the number of Gaussians in p(y | x). By default it is selected on held-out samples.
    bandwidth
        With y: their standard deviation, after scaling. By default it is selected likewise.
    n_bins
        The number of quantile bins for a numeric y. By default 6, or fewer below 180 samples.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_iris
    >>> flowers, _ = load_iris(return_X_y=True)
    >>> result = daskdep.sammon(flowers, n_restarts=1)
    >>> result["embedding"].shape, round(float(result["stress"]), 3)
    ((150, 2), 0.006)
    """
    if n_landmarks is not None and n_landmarks <= n_components:
        raise InputError(
            f"n_landmarks must exceed n_components={n_components}; got n_landmarks={n_landmarks}."
        )
    subsample_rows = max(_choose_landmark_count(inputs.n_samples, n_landmarks), MAX_STRESS_ROWS)
    space = fit_metric_space(inputs, subsample_rows, density, n_kernels, bandwidth, n_bins)
    data, seed = space.data.select_views("x"), inputs.options.seed

    subsample = space.draw_rows(subsample_rows)
    n_landmarks = _choose_landmark_count(data.n_samples, n_landmarks)
    landmarks = subsample[draw_subsample(len(subsample), n_landmarks, seed, "landmarks")]
    are_all_landmarks, metric = n_landmarks == data.n_samples, SammonMetric()
    if space.density is not None:
        uses_all_pairs = are_all_landmarks or path == "graph"
        n_steps = space.density.choose_step_count(path, n_steps, uses_all_pairs=uses_all_pairs)
        metric = SammonMetric(space.mixture, n_steps, path == "graph")

    component_count = min(n_components, n_landmarks - 1)
    n_restarts = n_restarts or _choose_restart_count(n_landmarks)
    objective = _build_objective(metric, landmarks)
    best = _minimize_stress(objective, component_count, n_restarts, max_iter, tol, seed)
    embedding = _canonicalize_embedding(objective, best.state.point)

    if are_all_landmarks:
        row_values, stress = _make_row_output(data, embedding), best.state.value
    else:
        embedder = LandmarkEmbedder.from_landmarks(
            metric, landmarks, embedding, objective.min_distance, data.n_samples
        )
        row_values = embedder.embed_dataset(data)
        stress_rows = draw_subsample(len(subsample), MAX_STRESS_ROWS, seed, "stress")
        stress = embedder.compute_stress(subsample[stress_rows])

    values = {
        "x/landmarks": landmarks,
        "landmark_embedding": embedding,
        "converged": best.converged,
        **row_values,
        "stress": stress,
    }
    chosen = {
        "n_landmarks": n_landmarks,
        "n_restarts": n_restarts,
        "least_distance": objective.min_distance,
        "n_steps": n_steps,
    }
    note = f"n_components={n_components} is capped at {component_count} (n_samples - 1)."
    return space.make_fit(values, chosen, [note] if component_count < n_components else [])


def _choose_landmark_count(n_samples: int, n_landmarks: int | None) -> int:
    default = n_samples if n_samples <= MAX_ALL_LANDMARK_ROWS else DEFAULT_LANDMARK_COUNT
    return min(n_landmarks or default, n_samples)


def _choose_restart_count(n_landmarks: int) -> int:
    return int(np.clip(MAX_RESTART_PAIRS // n_landmarks**2, 1, MAX_DEFAULT_RESTARTS))


def _build_objective(metric: SammonMetric, landmarks: np.ndarray) -> SammonStress:
    distances = metric.compute_pairwise_distances(metric.make_points(quantize_rows(landmarks)))
    if not distances.any():
        raise InputError(f"All distances between the {len(landmarks):,} landmarks are 0.")
    return SammonStress.from_distances(distances)


def _minimize_stress(
    objective: SammonStress,
    n_components: int,
    n_restarts: int,
    max_iter: int,
    tol: float,
    seed: int,
) -> IterationResult[LbfgsState]:
    """Run L-BFGS from classical MDS and from perturbed copies of it, and return the best run."""
    rng = make_generator(seed, "sammon")
    initial_point = compute_classical_mds(objective.distances, n_components, rng).T.ravel()
    noise = [
        0.5 * initial_point.std() * rng.standard_normal(len(initial_point))
        for _ in range(n_restarts - 1)
    ]
    minimize = partial(
        minimize_lbfgs,
        objective.compute_loss,
        objective.precondition,
        name="sammon",
        max_iter=max_iter,
        tol=tol * min(objective.compute_loss(initial_point)[0], 1),
    )
    runs = [minimize(initial_point + perturbation) for perturbation in [0, *noise]]
    return min(runs, key=attrgetter("state.value"))


def _canonicalize_embedding(objective: SammonStress, point: np.ndarray) -> np.ndarray:
    """Center the embedding, rotate it to its principal axes, fix signs, and merge duplicates."""
    embedding = point.reshape(-1, len(objective.distances)).T
    embedding = embedding - embedding.mean(axis=0)
    embedding = embedding @ np.linalg.eigh(embedding.T @ embedding)[1][:, ::-1]
    embedding = embedding * compute_signs(embedding)
    is_duplicate = objective.distances <= DUPLICATE_TOLERANCE * objective.min_distance
    return embedding[is_duplicate.argmax(axis=1)]


def _make_row_output(data: BlockDataset, embedding: np.ndarray) -> dict[str, Array]:
    """Return `embedding` as a per-sample output, which is lazy if the input is."""
    outputs = {"embedding": RowOutput(embedding.shape[1:])}
    return data.map_rows(partial(_select_block_rows, embedding), outputs, name="embedding")


def _select_block_rows(embedding: np.ndarray, rows: RowBlock) -> dict[str, np.ndarray]:
    return {"embedding": embedding[rows.indices]}
