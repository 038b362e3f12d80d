"""Draws of the cross-correlation matrix of two views that share no component."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.largest_correlation import standardize_correlation
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import map_tasks

PERMUTATION_BATCH_SIZE = 100

type AxisCounts = tuple[int, int]


class NullProducts(NamedTuple):
    """The cross-correlation matrices of two whitened views, by permutation."""

    permuted: np.ndarray
    dof: int
    observed: np.ndarray | None
    """Without a permutation. None if only a subsample was permuted."""

    def scale_to(self, total_dof: int, seed: int) -> NullProducts:
        """Convert the draws of a subsample to draws of all rows.

        The cross products of all rows are a sum over disjoint subsamples. Summing as many draws
        preserves the rate at which extreme values coincide.
        """
        part_count, draw_count = total_dof // self.dof, len(self.permuted)
        if part_count == 1:
            return self._replace(observed=None)
        probabilities = np.full(draw_count, 1 / draw_count)
        counts = make_generator(seed, "null_sums").multinomial(
            part_count, probabilities, draw_count
        )
        means = np.tensordot(counts / part_count - probabilities, self.permuted, 1)
        return NullProducts(means, part_count * self.dof, None)

    def compute_statistics(self, axis_counts: AxisCounts, removed_count: int) -> np.ndarray:
        """Standardize the largest correlation, after removing the leading canonical pairs."""
        x, y = map(slice, axis_counts)
        products = self.permuted[:, x, y]
        if removed_count >= min(axis_counts):
            return np.zeros(len(products))
        if self.observed is None:
            removed_count = 0
        elif removed_count:
            left, _, right = np.linalg.svd(self.observed[x, y])
            products = left.T[removed_count:] @ products @ right[removed_count:].T
        _, x_count, y_count = products.shape
        grams = products @ products.mT if x_count <= y_count else products.mT @ products
        correlations = np.sqrt(np.abs(np.linalg.eigvalsh(grams)[:, -1]))
        return standardize_correlation(correlations, x_count, y_count, self.dof - removed_count)


class NullProductSampler(NamedTuple):
    """Draws the cross products of a whitened `sample`, with the rows of y permuted or flipped."""

    sample: ExchangeableSample
    batch_count: int
    seed: int
    sample_index: int
    flips_signs: bool = False

    def draw_products(self, total_dof: int) -> NullProducts:
        """Return the draws for the `total_dof` degrees of freedom of all rows."""
        x, y = map(np.ascontiguousarray, self.sample.views)
        batches = map_tasks(
            self._replace(sample=replace(self.sample, views=[x, y]))._draw_batch,
            range(self.batch_count),
            name="permute",
            flops_per_item=2.0 * PERMUTATION_BATCH_SIZE * x.size * y.shape[1],
            checkpoint=False,
        )
        null = NullProducts(np.concatenate(batches), count_dof(self.sample), x.T @ y / len(x))
        return null if null.dof == total_dof else null.scale_to(total_dof, self.seed)

    def _draw_batch(self, batch: int) -> np.ndarray:
        x, y = self.sample.views
        rng = make_generator(self.seed, "shuffles", self.sample_index, batch)
        if self.flips_signs:
            draws = (
                y * signs for signs in rng.choice([-1.0, 1.0], (PERMUTATION_BATCH_SIZE, len(y), 1))
            )
        else:
            orders = self.sample.draw_permutations(rng, PERMUTATION_BATCH_SIZE)
            draws = (y.take(order, axis=0) for order in orders)
        return np.array([x.T @ draw for draw in draws]) / len(x)


def count_dof(sample: ExchangeableSample) -> int:
    return sample.residual_dof + sample.nuisance.shape[1]
