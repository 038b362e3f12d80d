"""The batch training algorithm of the self-organizing map."""

from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from daskdep.methods.metric._supervision import quantize_rows
from daskdep.methods.metric._tiling import split_rows
from daskdep.stats.linear import compute_signs
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.memberships import find_nearest_centers, sum_by_label
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.fisher import compute_hellinger_embedding
from daskdep_workers.kernels.metric.lattice import Lattice
from daskdep_workers.kernels.metric.unit_search import FisherUnitSearch, UnitSearch
from daskdep_workers.kernels.pca import compute_principal_axes
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import IterationResult, run_iterations

ORDERING_EPOCHS = 20
"""The length of the ordering phase, in which the neighborhood shrinks to its final radius."""
COARSE_EPOCHS = 12
"""In the first ordering epochs the neighborhood is wide, so a smaller subsample suffices."""
DAMPING_FACTOR = 0.75
MEMBERSHIP_WEIGHT = 0.3
"""See `compute_hellinger_embedding`."""
SUBSAMPLE_BLOCK_ROWS = 5000


class SomState(NamedTuple):
    codebook: np.ndarray
    epoch: int = 0
    quantization_error: float = np.inf
    """Before the last update."""


def split_subsample(x: np.ndarray) -> BlockCollection[np.ndarray]:
    """Split rows that are in memory into blocks, so that an epoch on them runs in parallel."""
    return BlockCollection(split_rows(x, SUBSAMPLE_BLOCK_ROWS))


@dataclass(frozen=True)
class SomTrainer:
    lattice: Lattice
    search: UnitSearch
    final_radius: float

    @cached_property
    def radii(self) -> np.ndarray:
        """The neighborhood radius of each ordering epoch."""
        initial_radius = max(max(self.lattice.shape) / 4, self.final_radius)
        return np.geomspace(initial_radius, self.final_radius, ORDERING_EPOCHS)

    def initialize_codebook(
        self, x: np.ndarray, mixture: ClassMixture | None, seed: int
    ) -> np.ndarray:
        """Align the lattice with two principal components of x, or with `mixture` of √p(y | x)."""
        lattice, points = self.lattice, x
        if mixture is not None:
            logits, proportions = mixture.compute_logits(x), mixture.class_proportions
            points = compute_hellinger_embedding(logits, proportions, MEMBERSHIP_WEIGHT)
        directions = compute_principal_axes(points, 2, make_generator(seed, "som")).directions
        scores = np.zeros((len(x), 2))
        scores[:, : directions.shape[1]] = points @ (directions * compute_signs(directions))
        if lattice.column_count > lattice.row_count:
            scores = scores[:, ::-1]
        ranks = [np.searchsorted(np.sort(axis), axis) for axis in quantize_rows(scores).T]
        positions = (np.column_stack(ranks) + 0.5) / len(x) * lattice.positions.max(axis=0)
        sums = _sum_by_unit(x, find_nearest_centers(positions, lattice.positions), lattice.size)
        means = np.tile(x.mean(axis=0), (lattice.size, 1))
        return self._update_codebook(means, sums, self.radii[0])

    def run_ordering_phase(
        self, codebook: np.ndarray, coarse_rows: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Shrink the neighborhood to its final radius, first on `coarse_rows`, then on `rows`."""
        state = SomState(codebook)
        for x, count in (coarse_rows, COARSE_EPOCHS), (rows, ORDERING_EPOCHS - COARSE_EPOCHS):
            run_epoch = partial(self._run_epoch, split_subsample(x))
            state = run_iterations(run_epoch, state, name="order", max_iter=count).state
        return state.codebook

    def run_convergence_phase(
        self,
        codebook: np.ndarray,
        blocks: BlockCollection[np.ndarray],
        *,
        name: str,
        max_iter: int,
        tol: float,
    ) -> IterationResult[SomState]:
        """Run epochs at the final radius until the quantization error converges."""
        return run_iterations(
            partial(self._run_epoch, blocks),
            SomState(codebook, ORDERING_EPOCHS),
            name=name,
            max_iter=max_iter,
            objective=attrgetter("quantization_error"),
            tol=tol,
        )

    def _run_epoch(self, blocks: BlockCollection[np.ndarray], state: SomState) -> SomState:
        summarize = partial(sum_matched_rows, self.search, state.codebook)
        sums, distance_sum = blocks.reduce(summarize, name="epoch")
        radius = self.radii[min(state.epoch, ORDERING_EPOCHS - 1)]
        codebook = self._update_codebook(state.codebook, sums, radius)
        if isinstance(self.search, FisherUnitSearch):
            # A mean does not minimize Fisher distances, so undamped updates can oscillate.
            step_size = DAMPING_FACTOR ** max(state.epoch - ORDERING_EPOCHS + 3, 2)
            codebook = state.codebook + step_size * (codebook - state.codebook)
        return SomState(codebook, state.epoch + 1, distance_sum / sums[:, -1].sum())

    def _update_codebook(self, codebook: np.ndarray, sums: np.ndarray, radius: float) -> np.ndarray:
        """Return the neighborhood-weighted means. A unit with no weight keeps its vector."""
        smoothed = self.lattice.smooth_values(sums, radius)
        weights = smoothed[:, -1:]
        return np.divide(smoothed[:, :-1], weights, out=codebook.copy(), where=weights > 1e-200)


def sum_matched_rows(
    search: UnitSearch, codebook: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the sums of `_sum_by_unit`, and the total distance to the best-matching units."""
    matches = search.match_rows(x, codebook)
    return _sum_by_unit(x, matches.best, len(codebook)), matches.distances.sum()


def _sum_by_unit(x: np.ndarray, units: np.ndarray, unit_count: int) -> np.ndarray:
    """Return the sum of each unit's rows, with their count as the last column."""
    counts = np.bincount(units, minlength=unit_count)
    return np.column_stack([sum_by_label(x, units, unit_count), counts])
