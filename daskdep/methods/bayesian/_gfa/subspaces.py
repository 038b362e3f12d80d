"""Each view's regression on the design, and the principal components of its residuals."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskdep.methods.bayesian._gfa.batches import (
    BatchCollection,
    compute_column_powers,
    sum_batches,
)
from daskdep_workers.kernels.bayesian.gfa_factors import Batch, ObservedView
from daskdep_workers.kernels.bayesian.gfa_likelihoods import Likelihood
from daskdep_workers.kernels.seeding import make_generator

POWER_ITERATIONS = 3
OVERSAMPLING = 10
MIN_RELATIVE_EIGENVALUE = 1e-10
MIN_VARIANCE = 1e-100


class ViewRegression(NamedTuple):
    """Least squares of a view on the design; of log(1 + y) for counts."""

    likelihood: Likelihood
    counts: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    raw_sums: np.ndarray
    """The sums without the logarithm."""
    row_count: float
    coefficients: np.ndarray

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.counts

    @property
    def variances(self) -> np.ndarray:
        return np.maximum(self.squares / self.counts - self.means**2, MIN_VARIANCE)


class Projection(NamedTuple):
    """Maps a view to scores: its residuals, divided by `scales`, on orthonormal `axes`."""

    likelihood: Likelihood
    coefficients: np.ndarray
    scales: np.ndarray
    axes: np.ndarray

    def get_residuals(self, view: ObservedView, design: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return V and B of the residuals V - `design` B. V is sparse if the view is."""
        values = _stabilize_values(self.likelihood, view)
        if view.is_observed is None:
            return values, self.coefficients
        return values - view.is_observed * (design @ self.coefficients), 0 * self.coefficients


class PrincipalComponents(NamedTuple):
    projections: list[Projection]
    scatter: np.ndarray
    """The products of all views' scores, which are 0 where a view is missing."""
    overlaps: np.ndarray
    """The number of samples that each pair of views has."""

    @property
    def score_views(self) -> np.ndarray:
        """The index of each score's view."""
        ranks = [projection.axes.shape[1] for projection in self.projections]
        return np.repeat(np.arange(len(ranks)), ranks)

    def decompose_view(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the variances and axes of a view's components in terms of its scores."""
        is_selected = self.score_views == index
        values, vectors = decompose_symmetric(self.scatter[np.ix_(is_selected, is_selected)])
        return values / self.overlaps[index, index], vectors


def decompose_symmetric(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenpairs that are not rounding errors, in descending order."""
    values, vectors = np.linalg.eigh(matrix)
    order = np.flatnonzero(values > MIN_RELATIVE_EIGENVALUE * values.max(initial=0))[::-1]
    return values[order], vectors[:, order]


def _stabilize_values(likelihood: Likelihood, view: ObservedView) -> Any:
    return np.log1p(view.values) if likelihood == "negative_binomial" else view.values


def _sum_regression_terms(likelihoods: Sequence[Likelihood], batch: Batch) -> list[tuple]:
    terms = []
    for likelihood, view in zip(likelihoods, batch.views, strict=True):
        values, design = _stabilize_values(likelihood, view), batch.design[view.rows]
        if view.is_observed is None:
            design_sums = np.outer(design.sum(axis=0), np.ones(values.shape[1]))
        else:
            design = design * view.is_observed.any(axis=1, keepdims=True)
            design_sums = design.T @ view.is_observed.astype(float)
        squares = compute_column_powers(values)[1]
        terms.append(
            (
                design.T @ design,
                design_sums,
                design.T @ values,
                squares,
                np.ones(len(design)) @ view.values,
            )
        )
    return terms


def regress_views(
    batches: BatchCollection, likelihoods: Sequence[Likelihood], group_count: int
) -> list[ViewRegression]:
    """Regress each view on the design in one pass, with its missing values at the mean."""
    terms = sum_batches(batches, partial(_sum_regression_terms, likelihoods), name="regression")
    regressions = []
    for likelihood, (gram, design_sums, cross, squares, raw_sums) in zip(
        likelihoods, terms, strict=True
    ):
        counts, sums = design_sums[:group_count].sum(axis=0), cross[:group_count].sum(axis=0)
        inverse = np.linalg.pinv(gram, rcond=MIN_RELATIVE_EIGENVALUE, hermitian=True)
        coefficients = inverse @ (cross - design_sums * sums / counts)
        coefficients[:group_count] += sums / counts
        row_count = gram.diagonal()[:group_count].sum()
        regressions.append(
            ViewRegression(likelihood, counts, sums, squares, raw_sums, row_count, coefficients)
        )
    return regressions


def project_views(
    projections: Sequence[Projection], batch: Batch
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each view's scores, 0 where it is missing, and which views each sample has."""
    all_scores, is_present = [], np.zeros((len(batch.design), len(projections)), bool)
    for index, (projection, view) in enumerate(zip(projections, batch.views, strict=True)):
        design, weights = batch.design[view.rows], projection.axes / projection.scales[:, None]
        values, coefficients = projection.get_residuals(view, design)
        scores = np.zeros((len(batch.design), weights.shape[1]))
        scores[view.rows] = values @ weights - design @ (coefficients @ weights)
        is_present[view.rows, index] = view.is_observed is None or view.is_observed.any(axis=1)
        all_scores.append(scores)
    return all_scores, is_present


def _sum_products(projections: Sequence[Projection], batch: Batch) -> list[np.ndarray]:
    """Return the scatter, the overlaps, and each view's residuals times its scores."""
    all_scores, is_present = project_views(projections, batch)
    joint_scores = np.hstack(all_scores)
    products = [joint_scores.T @ joint_scores, is_present.T @ is_present.astype(float)]
    for projection, view, scores in zip(projections, batch.views, all_scores, strict=True):
        design, transposed = batch.design[view.rows], scores[view.rows].T
        values, coefficients = projection.get_residuals(view, design)
        products.append(
            ((transposed @ values - transposed @ design @ coefficients) / projection.scales).T
        )
    return [batch.weight * product for product in products]


def find_principal_components(
    batches: BatchCollection, regressions: Sequence[ViewRegression], rank: int, seed: int
) -> PrincipalComponents:
    """Find a subspace that holds each view's `rank` leading components, by subspace iteration."""
    rng = make_generator(seed, "gfa")
    products = [
        rng.standard_normal((len(item.counts), rank + OVERSAMPLING)) for item in regressions
    ]
    for _ in range(POWER_ITERATIONS + 1):
        projections = [
            Projection(
                item.likelihood,
                item.coefficients,
                np.sqrt(item.variances),
                _orthonormalize(product),
            )
            for item, product in zip(regressions, products, strict=True)
        ]
        summarize = partial(_sum_products, projections)
        scatter, overlaps, *products = sum_batches(batches, summarize, name="subspace")
        products = list(map(_shift_product, projections, products))
    return PrincipalComponents(projections, scatter, overlaps)


def _shift_product(projection: Projection, product: np.ndarray) -> np.ndarray:
    """Subtract half of the smallest Ritz value, which widens the gaps and keeps the order."""
    ritz_values = np.linalg.eigvalsh(projection.axes.T @ product)
    return product - projection.axes * ritz_values[:1] / 2


def _orthonormalize(matrix: np.ndarray) -> np.ndarray:
    """Return a basis of the columns. The Cholesky step restores the digits that the first loses."""
    values, vectors = decompose_symmetric(matrix.T @ matrix)
    basis = matrix @ (vectors / np.sqrt(values))
    return basis @ np.linalg.inv(np.linalg.cholesky(basis.T @ basis)).T
