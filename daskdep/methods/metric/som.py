"""The batch self-organizing map, in the Euclidean or the learning metric (Klami 2008, 6.2.1)."""

from functools import partial
from operator import itemgetter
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
from daskdep.methods.metric._classes import ClassEncoder
from daskdep.methods.metric._density import (
    DENSITY_OUTPUTS,
    estimate_density_bytes,
    fit_metric_space,
    load_mixture,
)
from daskdep.methods.metric._examples import make_overlapping_classes
from daskdep.methods.metric._mixture_fitting import Likelihood
from daskdep.methods.metric._model_selection import MAX_CANDIDATE_KERNELS
from daskdep.methods.metric._som_training import SomTrainer, split_subsample
from daskdep.methods.metric._supervision import (
    OPTIONALLY_SUPERVISED_INPUTS,
    choose_subsample_size,
    quantize_rows,
    select_x,
)
from daskdep.methods.metric._tiling import Array, subdivide_blocks
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.compiled import COMPILER_BYTES
from daskdep_workers.kernels.contingency import count_pairs
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.lattice import Lattice
from daskdep_workers.kernels.metric.unit_search import (
    EuclideanUnitSearch,
    FisherUnitSearch,
    UnitSearch,
)

MAX_SUBSAMPLE_ROWS = 20_000
MIN_COARSE_ROWS_PER_UNIT = 10
MAX_SUPERVISED_PASSES = 2
"""With y a pass is expensive, so the map converges on the subsample and these passes refine it."""
MAX_DEFAULT_SIDE = 20
MAX_SIDE = 5000
MAX_UNITS = 250_000
TARGET_BLOCK_COMPARISONS = 20_000_000
"""The number of rows in a block, times the number of units."""

LATTICE_DIMS = ("row", "column")
OUTPUTS = DENSITY_OUTPUTS | {
    "x/codebook": Output(
        (*LATTICE_DIMS, FEATURES),
        "The unit's codebook vector",
        constant="mean",
        has_input_units=True,
    ),
    "unit": Output(("sample",), "The best-matching unit, as row × columns + column"),
    "u_matrix": Output(LATTICE_DIMS, "Mean distance to the adjacent units"),
    "hits": Output(LATTICE_DIMS, "Number of samples for which this is the best-matching unit"),
    "y/class_shares": Output(
        (*LATTICE_DIMS, "class"), "Class proportions of the unit's labeled samples", optional=True
    ),
    "quantization_error": Output((), "Mean distance from a sample to its best-matching unit"),
    "topographic_error": Output((), "Fraction of samples whose two best units are not adjacent"),
    "converged": Output((), "Whether the quantization error converged"),
}


def _make_example(rng: np.random.Generator) -> Example:
    parameters = {"shape": (4, 3), "n_kernels": 4, "bandwidth": 1.0}
    return Example(make_overlapping_classes(rng), parameters)


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    shape = parameters.shape or (MAX_DEFAULT_SIDE, MAX_DEFAULT_SIDE)
    unit_count, feature_count = shape[0] * shape[1], inputs.feature_counts["x"]
    if not 2 <= unit_count <= MAX_UNITS or max(shape) > MAX_SIDE:
        raise InputError(
            f"shape must give from 2 to {MAX_UNITS:,} units, with no side above {MAX_SIDE:,}; "
            f"got shape={shape}."
        )
    density_bytes = estimate_density_bytes(inputs, parameters.n_kernels)
    subsample_rows = min(inputs.n_samples, choose_subsample_size(inputs, MAX_SUBSAMPLE_ROWS))
    array_bytes = feature_count * (32 * subsample_rows + 64 * unit_count)
    return MemoryEstimate(
        COMPILER_BYTES + density_bytes + array_bytes,
        max(density_bytes, 8 * unit_count * (3 * feature_count + 64)),
        "Use a smaller shape or fewer features",
    )


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    data, view = select_x(data), fitted.views["x"]
    mixture = load_mixture(fitted) if "y" in fitted.views else None
    path, n_steps, n_candidates = itemgetter("path", "n_steps", "n_candidates")(fitted.parameters)
    search = _make_unit_search(mixture, path, n_steps, n_candidates)
    codebook = (fitted["x/codebook"].reshape(-1, view.feature_count) - view.mean) / view.scale
    return Fit(data, _assign_units(data, search, codebook))


@method(
    inputs=OPTIONALLY_SUPERVISED_INPUTS,
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
@select_blas_threads(MAX_CANDIDATE_KERNELS)
def som(
    inputs: AlignedViews,
    *,
    shape: tuple[PositiveInt, PositiveInt] | None = None,
    topology: Literal["rectangular", "hexagonal"] = "rectangular",
    radius: PositiveFloat = 0.8,
    max_iter: PositiveInt = 20,
    tol: NonNegativeFloat = 2e-3,
    path: Literal["local", "line"] = "line",
    n_steps: PositiveInt = 10,
    n_candidates: PositiveInt = 10,
    density: Likelihood = "conditional",
    n_kernels: PositiveInt | None = None,
    bandwidth: PositiveFloat | None = None,
    n_bins: PositiveInt | None = None,
) -> Fit:
    """A self-organizing map: a lattice of codebook vectors in which adjacent ones are similar.

    Each epoch assigns every sample to its best-matching unit, and sets each unit to the mean of the
    samples that are assigned near it on the lattice. Without y the distance is Euclidean. With y it
    is the learning metric, so units concentrate where p(y | x) changes (Klami 2008, section 6.2.1).

    Parameters
    ----------
    covariates
        With y: variables whose own prediction of y is the baseline for the held-out gain.
    groups
        With y: labels of dependent samples, such as donors. Validation folds keep them together.
    shape
        The numbers of rows and columns. By default a square of about 5√n units, at most 20 × 20.
    topology
        On a hexagonal lattice the odd rows are shifted right by half a unit.
    radius
        The final standard deviation of the Gaussian neighborhood, in lattice units. A smaller one
        fits the samples more closely, and a larger one gives a smoother map.
    max_iter
        The maximum number of epochs at the final radius, after 20 ordering epochs.
    tol
        Stop when the relative change of the quantization error in an epoch is below this.
    path
        With y: "local" evaluates J at the sample, and "line" integrates along the line to the unit.
    n_steps
        With y: the number of integration steps along a line.
    n_candidates
        With y: the number of units, preselected by local distance, whose line distance is computed.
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
    >>> result = daskdep.som(flowers, shape=(6, 4))
    >>> result["x/codebook"].shape, int(result["hits"].sum())
    ((6, 4, 4), 150)
    """
    subsample_rows = choose_subsample_size(inputs, MAX_SUBSAMPLE_ROWS)
    space = fit_metric_space(inputs, subsample_rows, density, n_kernels, bandwidth, n_bins)
    data, is_supervised = space.data, space.density is not None
    lattice = Lattice(*(shape or _choose_shape(data.n_samples)), topology == "hexagonal")
    search = _make_unit_search(space.mixture, path, n_steps, n_candidates)
    trainer = SomTrainer(lattice, search, radius)
    persisted = data.persist(_choose_block_rows(lattice.size))

    subsample = quantize_rows(space.draw_rows(subsample_rows))
    coarse_count = max(len(subsample) // 4, MIN_COARSE_ROWS_PER_UNIT * lattice.size)
    coarse_rows = quantize_rows(space.draw_rows(coarse_count))
    codebook = trainer.initialize_codebook(coarse_rows, space.mixture, data.options.seed)
    codebook = trainer.run_ordering_phase(codebook, coarse_rows, subsample)
    result = trainer.run_convergence_phase(
        codebook, split_subsample(subsample), name="converge_subsample", max_iter=max_iter, tol=tol
    )
    codebook, converged = result.state.codebook, result.converged
    if len(subsample) < data.n_samples:
        blocks = persisted.blocks.map(itemgetter("x"))
        max_passes = min(max_iter, MAX_SUPERVISED_PASSES) if is_supervised else max_iter
        result = trainer.run_convergence_phase(
            codebook, blocks, name="converge", max_iter=max_passes, tol=tol
        )
        codebook = result.state.codebook
        converged = result.converged or (converged and is_supervised)

    view = data.views["x"]
    encoder = None if space.density is None else space.density.supervised.encoder
    values = {
        **_compute_diagnostics(persisted, encoder, search, lattice, codebook),
        "x/codebook": (codebook * view.scale + view.mean).reshape(*lattice.shape, -1),
        "converged": converged,
        **_assign_units(data.select_views("x"), search, codebook),
    }
    return space.make_fit(values, {"shape": lattice.shape}, [])


def _choose_shape(n_samples: int) -> tuple[int, int]:
    side = int(np.clip(round(np.sqrt(5 * np.sqrt(n_samples))), 2, MAX_DEFAULT_SIDE))
    return side, side


def _choose_block_rows(unit_count: int) -> int:
    return int(np.clip(TARGET_BLOCK_COMPARISONS // unit_count, 256, 100_000))


def _make_unit_search(
    mixture: ClassMixture | None, path: str, n_steps: int, n_candidates: int
) -> UnitSearch:
    """The topographic error needs the second-best unit, so there are at least 2 candidates."""
    if mixture is None:
        return EuclideanUnitSearch()
    if path == "local":
        return FisherUnitSearch(mixture, n_steps=1, n_candidates=2)
    return FisherUnitSearch(mixture, n_steps, max(n_candidates, 2))


def _compute_diagnostics(
    data: BlockDataset,
    encoder: ClassEncoder | None,
    search: UnitSearch,
    lattice: Lattice,
    codebook: np.ndarray,
) -> dict[str, object]:
    """Return the U-matrix, and the errors and counts from one pass."""
    summarize = partial(_summarize_matches, encoder, search, lattice, codebook)
    totals = data.reduce(summarize, name="diagnose")
    surrounding, is_adjacent = lattice.find_neighbors()
    distances = search.compute_distances(codebook, codebook, surrounding)
    values: dict[str, object] = {
        "u_matrix": distances.mean(axis=1, where=is_adjacent).reshape(lattice.shape),
        "hits": totals["hits"].reshape(lattice.shape),
        "quantization_error": totals["distance_sum"] / data.n_samples,
        "topographic_error": totals["nonadjacent_count"] / data.n_samples,
    }
    if encoder is not None:
        counts = totals["class_counts"].reshape(*lattice.shape, -1)
        labeled_counts = counts.sum(axis=2, keepdims=True)
        values["y/class_shares"] = counts / np.where(labeled_counts, labeled_counts, np.nan)
    return values


def _summarize_matches(
    encoder: ClassEncoder | None,
    search: UnitSearch,
    lattice: Lattice,
    codebook: np.ndarray,
    rows: RowBlock,
) -> dict[str, np.ndarray]:
    best, second_best, distances = search.match_rows(rows["x"], codebook, with_second_best=True)
    totals = {
        "hits": np.bincount(best, minlength=lattice.size),
        "distance_sum": distances.sum(),
        "nonadjacent_count": (~lattice.are_adjacent(best, second_best)).sum(),
    }
    if encoder is not None:
        shape = lattice.size, encoder.class_count
        totals["class_counts"] = count_pairs(best, encoder.encode_rows(rows), shape)
    return totals


def _assign_units(data: BlockDataset, search: UnitSearch, codebook: np.ndarray) -> dict[str, Array]:
    data = subdivide_blocks(data, _choose_block_rows(len(codebook)))
    outputs = {"unit": RowOutput((), np.int64)}
    return data.map_rows(partial(_find_best_units, search, codebook), outputs, name="unit")


def _find_best_units(
    search: UnitSearch, codebook: np.ndarray, rows: RowBlock
) -> dict[str, np.ndarray]:
    return {"unit": search.match_rows(rows["x"], codebook).best}
