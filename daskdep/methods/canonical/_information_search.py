"""Maximizes the mutual information one component at a time, by L-BFGS from several starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np

from daskdep.methods.canonical._mutual_information import ParzenInformation
from daskdep.stats.lbfgs import LbfgsState, has_converged, initialize_lbfgs, take_lbfgs_step
from daskdep.views import RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.execution import identity
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import (
    IterationResult,
    map_tasks,
    run_iterations,
    run_parallel_iterations,
)

Deflation = Literal["uncorrelated", "orthogonal"]

INITIALIZATION_SWEEPS = 12
MIN_FLOAT32_VALUES = 2**20
"""From this size on, the starting points are computed in float32; they need little precision."""
MAX_RESTART_ITER = 40
RESTART_TOLERANCE = 2e-4


class SearchOptions(NamedTuple):
    n_components: int
    deflation: Deflation
    bandwidth: float | None
    n_restarts: int
    max_iter: int
    tol: float
    seed: int


class DependentComponents(NamedTuple):
    weights: list[np.ndarray]
    """Each view's weights on the solver's coordinates."""
    information: np.ndarray
    converged: bool


class DependentComponent(NamedTuple):
    weights: list[np.ndarray]
    information: float
    converged: bool


@dataclass(frozen=True)
class InformationLoss:
    """The negative information. A point concatenates one whitened direction per view."""

    information: ParzenInformation
    blocks: BlockCollection[RowBlock]
    bases: Sequence[np.ndarray]

    @classmethod
    def from_rows(
        cls, rows: RowBlock, bases: Sequence[np.ndarray], bandwidth: float | None
    ) -> InformationLoss:
        """Return the loss on `rows`, which must hold the views and no side inputs."""
        information = ParzenInformation(list(rows.values), len(rows), bandwidth)
        return cls(information, BlockCollection.from_block(rows), bases)

    @cached_property
    def _slices(self) -> list[slice]:
        offsets = accumulate((basis.shape[1] for basis in self.bases), initial=0)
        return [slice(*span) for span in pairwise(offsets)]

    def split_directions(self, point: np.ndarray) -> list[np.ndarray]:
        return [point[span] for span in self._slices]

    def compute_weights(self, point: np.ndarray) -> list[np.ndarray]:
        """Return each view's weights, for scores of unit variance."""
        views = zip(self.bases, self.split_directions(point), strict=True)
        return [basis @ (direction / (direction @ direction) ** 0.5) for basis, direction in views]

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, directions = self.compute_weights(point), self.split_directions(point)
        value, gradients = self.information.compute_with_gradient(self.blocks, weights)
        tangents = []
        for basis, direction, gradient in zip(self.bases, directions, gradients, strict=True):
            unconstrained, squared_norm = gradient @ basis, direction @ direction
            radial = direction * (direction @ unconstrained / squared_norm)
            tangents.append((radial - unconstrained) / squared_norm**0.5)
        return -value, np.concatenate(tangents)


def extract_components(
    rows: RowBlock,
    bases: Sequence[np.ndarray],
    options: SearchOptions,
    full_loss: InformationLoss | None = None,
) -> DependentComponents:
    components = iter_components(rows, bases, options, full_loss)
    weights, information, converged = zip(*components, strict=True)
    by_view = [np.column_stack(columns) for columns in zip(*weights, strict=True)]
    return DependentComponents(by_view, np.array(information), all(converged))


def iter_components(
    rows: RowBlock,
    bases: Sequence[np.ndarray],
    options: SearchOptions,
    full_loss: InformationLoss | None = None,
) -> Iterator[DependentComponent]:
    """For each component: search on `rows`, refine on `full_loss` if given, and deflate."""
    for _ in range(options.n_components):
        loss = InformationLoss.from_rows(rows, bases, options.bandwidth)
        state, converged = _run_restarts(rows, loss, options), True
        if full_loss:
            result = _refine_solution(replace(full_loss, bases=bases), state, options)
            state, converged = result.state, result.converged
        weights = loss.compute_weights(state.point)
        yield DependentComponent(weights, -state.value, converged)
        normals = loss.split_directions(state.point)
        if options.deflation == "orthogonal":
            normals = list(map(np.matmul, weights, bases))
        bases = list(map(_deflate_basis, bases, normals))


def _deflate_basis(basis: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Restrict a whitening basis to the orthogonal complement of `normal`; it still whitens."""
    return basis @ np.linalg.qr(normal[:, None], mode="complete")[0][:, 1:]


def _run_restarts(rows: RowBlock, loss: InformationLoss, options: SearchOptions) -> LbfgsState:
    """Optimize each start to a loose tolerance, and return the best."""
    points = _compute_starts(list(map(np.matmul, rows.values.values(), loss.bases)), options)
    results = run_parallel_iterations(
        partial(take_lbfgs_step, loss, identity),
        [initialize_lbfgs(loss, point) for point in points],
        name="restarts",
        max_iter=min(MAX_RESTART_ITER, options.max_iter),
        until=partial(has_converged, RESTART_TOLERANCE),
    )
    return min((result.state for result in results), key=lambda state: round(state.value, 9))


def _refine_solution(
    loss: InformationLoss, start: LbfgsState, options: SearchOptions
) -> IterationResult[LbfgsState]:
    return run_iterations(
        partial(take_lbfgs_step, loss, identity),
        initialize_lbfgs(loss, start.point, start.history),
        name="ascend",
        max_iter=options.max_iter,
        objective=lambda state: -state.value,
        until=lambda state: bool(state.decreases) and max(state.decreases[-2:]) <= options.tol,
    )


def _compute_starts(whitened_views: list[np.ndarray], options: SearchOptions) -> list[np.ndarray]:
    if sum(view.size for view in whitened_views) >= MIN_FLOAT32_VALUES:
        whitened_views = [view.astype(np.float32) for view in whitened_views]
    return map_tasks(
        partial(_compute_start, whitened_views, options.seed),
        range(options.n_restarts),
        name="starts",
        flops_per_item=INITIALIZATION_SWEEPS
        * sum(view.size * view.shape[1] for view in whitened_views),
    )


def _compute_start(whitened_views: Sequence[np.ndarray], seed: int, index: int) -> np.ndarray:
    """Return directions whose scores, or for some views their squares, correlate with the others.

    Start 0 is close to the CCA solution. The later ones cycle through squaring each view in turn,
    squaring all views, and a random point.
    """
    view_count, rng = len(whitened_views), make_generator(seed, "deca", index)
    directions = [
        np.asarray(rng.standard_normal(view.shape[1]), view.dtype) for view in whitened_views
    ]
    phase = (index - 1) % (view_count + 2)
    is_squared = [index > 0 and phase in (view, view_count) for view in range(view_count)]

    def compute_response(view: int) -> np.ndarray:
        scores = whitened_views[view] @ directions[view]
        scores = np.abs(scores) if is_squared[view] else scores
        scores -= scores.sum() / len(scores)
        return scores / ((scores @ scores / len(scores)) ** 0.5 or 1)

    for _ in range(INITIALIZATION_SWEEPS) if index == 0 or any(is_squared) else ():
        for view in np.argsort(np.logical_not(is_squared), kind="stable"):
            responses = [compute_response(other) for other in range(view_count) if other != view]
            target = sum(responses[1:], responses[0])
            if is_squared[view]:
                values, vectors = np.linalg.eigh(_compute_scatter(whitened_views[view], target))
                directions[view] = vectors[:, np.abs(values).argmax()]
            elif (slopes := target @ whitened_views[view]).any():
                directions[view] = slopes
    return np.concatenate(
        [vector / np.linalg.norm(vector) for vector in directions], dtype=np.float64
    )


def _compute_scatter(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Xᵀ diag(weights) X as a difference of symmetric products, which halves the flops."""
    positive, negative = (
        values[mask] * np.sqrt(np.abs(weights[mask, None])) for mask in (weights > 0, weights <= 0)
    )
    return positive.T @ positive - negative.T @ negative
