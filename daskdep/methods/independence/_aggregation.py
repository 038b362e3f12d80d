"""Aggregates HSIC over all pairs of kernels of two families, under one null distribution.

As in HSICAgg (Schrab, Kim, Guedj and Gretton, 2022), every pair is evaluated on the same random
draws, so the p-value accounts for their number and their correlation.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._kernel_families import KernelFamily
from daskdep.stats.exchangeable import ExchangeableSample, center_strata, compute_group_means
from daskdep.stats.null_distributions import CHI2_SKEWNESS, compute_gamma_tail
from daskdep.stats.permutation_test import NullSampler, run_sequential_test
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.kernels.slicing import iter_slices

MAX_PERMUTATION_ROWS = 500
"""With more independent rows, the sums of segments are close enough to symmetric."""
SEGMENT_COUNT = 32
MAX_LEVERAGE = 0.99
MAX_BATCH_VALUES = 2**18
FLOPS_PER_PRODUCT_ENTRY = 150
"""The cost of squaring and weighting one entry of a cross-product matrix."""
SCORE_TOLERANCE = 1e-4
"""Scores that differ by less are ties in single precision."""


class AggregatedResult(NamedTuple):
    p_value: float
    null: str
    n_permutations: int


class _CenteredFamily(NamedTuple):
    """A family whose centered kernel matrices have a Frobenius norm of √n, or of 0."""

    features: np.ndarray
    weights: np.ndarray
    priors: np.ndarray
    diagonals: np.ndarray
    """With shape (rows, kernels)."""
    cubed_traces: np.ndarray
    """An approximation of tr K³ / (tr K²)^1.5."""


class _PairScorer(NamedTuple):
    """Converts cross-products of features to the aggregated statistic."""

    x_weights: np.ndarray
    y_weights: np.ndarray
    skewness: np.ndarray
    log_priors: np.ndarray

    def compute_statistics(self, products: np.ndarray) -> np.ndarray:
        """Return tr KL with shape (draws, x's kernels, y's kernels). Overwrites `products`."""
        squares = np.square(products, out=products).reshape(-1, products.shape[2])
        return self.x_weights @ (squares @ self.y_weights.T).reshape(*products.shape[:2], -1)

    def compute_scores(self, deviations: np.ndarray) -> np.ndarray:
        """Return log Σ prior / p for each draw, from deviations with a null variance of 2.

        Chernoff's bound for a gamma distribution approximates p. That only makes the pairs
        comparable: the p-value of the test does not depend on its accuracy.
        """
        excess = np.abs(deviations) * self.skewness / 8**0.5
        terms = np.copysign(excess - np.log1p(excess), deviations) * 4 / self.skewness**2
        terms = (terms + self.log_priors).reshape(len(terms), -1)
        largest = terms.max(axis=1)
        return largest + np.log(np.exp(terms - largest[:, None]).sum(axis=1), dtype=float)


def run_aggregated_test(
    sample: ExchangeableSample,
    families: tuple[KernelFamily, KernelFamily],
    n_permutations: int | None,
    seed: int,
) -> AggregatedResult:
    """Test the two views of `sample`, which are the features of `families`.

    Permutations allow for rare values and, as circular shifts, for autocorrelation. Sign flips
    allow for variances that depend on the nuisance regressors, and are faster. Where both apply,
    the larger p-value is valid if either is.
    """
    run_test = partial(
        run_sequential_test, n_permutations=n_permutations, seed=seed, extrapolate=sample.is_serial
    )
    uses_permutations = sample.is_serial or sample.row_count <= MAX_PERMUTATION_ROWS
    min_p_value = 0.0
    if sample.nuisance.size or not uses_permutations:
        views = [sample.remove_nuisance(v) if sample.nuisance.size else v for v in sample.views]
        x, y, scorer = _center_pair(sample, views, families)
        sampler, closed_form = _make_flip_sampler(sample, x, y, scorer, seed)
        min_p_value, count = run_test(sampler, name="hsic_flips")
        if not uses_permutations:
            return AggregatedResult(max(min_p_value, closed_form), "segment_flip", count)
    rng = make_generator(seed, "nuisance_signs")
    views = [_redraw_nuisance(sample, view, rng) for view in sample.views]
    sampler = _make_permutation_sampler(sample, *_center_pair(sample, views, families))
    p_value, count = run_test(sampler, name="hsic_null")
    null = "shift" if sample.is_serial else "permutation"
    return AggregatedResult(max(p_value, min_p_value), null, count)


def _center_pair(
    sample: ExchangeableSample, views: list[np.ndarray], families: tuple[KernelFamily, KernelFamily]
) -> tuple[_CenteredFamily, _CenteredFamily, _PairScorer]:
    x, y = map(partial(_center_family, sample.strata), views, families)
    skewness = np.maximum(CHI2_SKEWNESS * np.outer(x.cubed_traces, y.cubed_traces), 0.05)
    log_priors = np.log(np.outer(x.priors, y.priors))
    return x, y, _PairScorer(x.weights, y.weights, *np.array([skewness, log_priors], np.float32))


def _redraw_nuisance(
    sample: ExchangeableSample, values: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace the nuisance component of `values` by that of its residuals with random signs.

    A kernel feature varies only for some values of the regressors. The permuted residuals of
    `make_exchangeable` would add variance for the other values, in both views alike.
    """
    if not sample.nuisance.size:
        return values
    leverages = np.minimum(compute_squared_norms(sample.nuisance), MAX_LEVERAGE)
    multipliers = rng.choice([-1, 1], sample.row_count) / np.sqrt(1 - leverages)
    residuals = sample.remove_nuisance(values)
    return residuals + sample.nuisance @ (sample.nuisance.T * multipliers @ residuals)


def _center_family(strata: np.ndarray, values: np.ndarray, family: KernelFamily) -> _CenteredFamily:
    centered = values - values[0]  # A constant feature becomes exactly 0.
    features = center_strata(centered, strata).astype(np.float32)
    features /= np.abs(features).max() or 1
    scatter = (features.T @ features).astype(float)
    norms = np.sqrt(np.einsum("kf,kf->k", family.weights @ scatter**2, family.weights))
    weights = family.weights / np.where(norms > 0, norms, np.inf)[:, None]
    # The first bound is exact for orthogonal features, and the second for equal eigenvalues.
    spectra = weights * scatter.diagonal()
    cubed_traces = np.maximum((spectra**3).sum(axis=1), 1 / np.maximum(spectra.sum(axis=1), 1))
    weights = (weights * np.sqrt(len(features))).astype(np.float32)
    return _CenteredFamily(features, weights, family.priors, features**2 @ weights.T, cubed_traces)


def _compute_null_means(x: _CenteredFamily, y: _CenteredFamily, strata: np.ndarray) -> np.ndarray:
    """Return the mean of Σ K_ij L_ij over i ≠ j under permutations, which centering makes positive.

    Within a stratum of m rows, the mean off-diagonal entry is -1 / (m - 1) of the diagonal's mean.
    """
    (x_means, sizes), (y_means, _) = (compute_group_means(v.diagonals, strata) for v in (x, y))
    return ((x_means.T * sizes / np.maximum(sizes - 1, 1)) @ y_means).astype(np.float32)


def _make_permutation_sampler(
    sample: ExchangeableSample, x: _CenteredFamily, y: _CenteredFamily, scorer: _PairScorer
) -> NullSampler:
    identity = np.arange(sample.row_count)
    null_means = _compute_null_means(x, y, sample.strata)
    score = partial(_score_permutations, x, y, scorer, null_means)
    entry_count = x.features.shape[1] * y.features.shape[1]
    return NullSampler(
        _subtract_tolerance(score(identity[None])[0]),
        partial(
            _draw_scores,
            sample.draw_permutations,
            partial(_mark_identity, score),
            y.features.size + entry_count,
        ),
        entry_count * (2 * sample.row_count + FLOPS_PER_PRODUCT_ENTRY),
    )


def _mark_identity(score: Callable[[np.ndarray], np.ndarray], orders: np.ndarray) -> np.ndarray:
    return np.where((orders == np.arange(orders.shape[1])).all(axis=1), np.inf, score(orders))


def _score_permutations(
    x: _CenteredFamily,
    y: _CenteredFamily,
    scorer: _PairScorer,
    null_means: np.ndarray,
    orders: np.ndarray,
) -> np.ndarray:
    """Omit the diagonals of the kernel matrices, which correlate if the rows' variances differ."""
    statistics = scorer.compute_statistics(x.features.T @ y.features.take(orders, axis=0))
    diagonal_terms = x.diagonals.T @ y.diagonals.take(orders, axis=0)
    return scorer.compute_scores(statistics - diagonal_terms - null_means)


def _make_flip_sampler(
    sample: ExchangeableSample,
    x: _CenteredFamily,
    y: _CenteredFamily,
    scorer: _PairScorer,
    seed: int,
) -> tuple[NullSampler, float]:
    """Return the wild bootstrap of segments of rows, and a lower bound for its p-value.

    The sums of segments are skewed if both views have rare values. The bound, the smallest gamma
    p-value of any pair, prevents the absence of coincidences from being significant.
    """
    rows = np.arange(sample.row_count)
    order = rows if sample.is_serial else make_generator(seed, "segments").permutation(rows)
    segments = np.array_split(order, min(SEGMENT_COUNT, sample.row_count))
    products = np.array(
        [(x.features[own].T * _weight_segment(sample, own)) @ y.features[own] for own in segments]
    )
    own_terms = scorer.compute_statistics(products.copy()).sum(axis=0)
    deviations = scorer.compute_statistics((x.features.T @ y.features)[None]) - own_terms
    score = partial(_score_flips, products, scorer, own_terms)
    sampler = NullSampler(
        _subtract_tolerance(scorer.compute_scores(deviations)[0]),
        partial(_draw_scores, partial(_draw_signs, len(segments)), score, products[0].size),
        products[0].size * (2 * len(segments) + FLOPS_PER_PRODUCT_ENTRY),
    )
    return sampler, float(compute_gamma_tail(deviations / np.sqrt(2), scorer.skewness).min())


def _weight_segment(sample: ExchangeableSample, rows: np.ndarray) -> np.ndarray:
    """Return the weights that give a segment's products their part of the variance of the total.

    The regression correlates the residuals, and independent signs omit the covariances between
    segments. For segments of one row, these are the weights of the HC2 variance estimator.
    """
    strata, nuisance = sample.strata[rows], sample.nuisance[rows]
    sizes = sample.strata.searchsorted(strata, "right") - sample.strata.searchsorted(strata)
    projection = np.eye(len(rows)) - (strata[:, None] == strata) / sizes - nuisance @ nuisance.T
    variances = sample.residual_variances[rows]
    retained = np.maximum(compute_squared_norms(projection), variances**2)
    return np.sqrt(variances / retained).astype(np.float32)


def _draw_signs(segment_count: int, rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.choice(np.array([-1, 1], np.float32), (count, segment_count))


def _score_flips(
    products: np.ndarray, scorer: _PairScorer, own_terms: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    statistics = scorer.compute_statistics(np.tensordot(signs, products, 1))
    return scorer.compute_scores(statistics - own_terms)


def _draw_scores(
    draw: Callable[[np.random.Generator, int], np.ndarray],
    score: Callable[[np.ndarray], np.ndarray],
    values_per_draw: int,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    batches = iter_slices(count, max(MAX_BATCH_VALUES // values_per_draw, 1))
    return np.concatenate([score(draw(rng, batch.stop - batch.start)) for batch in batches])


def _subtract_tolerance(score: float) -> float:
    return float(score - SCORE_TOLERANCE * (1 + abs(score)))
