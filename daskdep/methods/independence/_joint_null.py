"""The distribution of the joint statistic (dHSIC) when each view's rows are permuted."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from daskdep_workers.kernels.seeding import make_generator


def compute_null_kernel(matrices: np.ndarray, seed: int) -> np.ndarray:
    """Return the kernel matrix whose spectrum, after centering, gives the null's χ² weights.

    Its feature map is ⊗φ - Σ_j φ_j ⊗ (the other views' means), on independently permuted rows.
    """
    rng = make_generator(seed, "joint_spectrum")
    orders = [rng.permutation(len(matrix)) for matrix in matrices]
    permuted = np.array(
        [matrix[np.ix_(order, order)] for matrix, order in zip(matrices, orders, strict=True)]
    )
    row_means, means = permuted.mean(axis=2), permuted.mean(axis=(1, 2))
    kernel = permuted.prod(axis=0)
    for view, matrix in enumerate(permuted):
        other_means = np.delete(row_means, view, axis=0).prod(axis=0)
        kernel += matrix * (np.delete(means, view).prod() - other_means - other_means[:, None])
        for other in set(range(len(means))) - {view}:
            remaining_mean = np.delete(means, [view, other]).prod()
            kernel += np.outer(row_means[view], row_means[other]) * remaining_mean
    return kernel


def compute_joint_moments(
    diagonals: np.ndarray, row_sums: np.ndarray, squared_norms: np.ndarray
) -> tuple[float, float]:
    """Return the exact mean and variance of the joint statistic over all permutations.

    With D a kernel matrix's diagonal, O its off-diagonal part and R its row sums, the statistic is
    a constant plus (Σ ΠD + Σ ΠO) / n² - 2 Σ ΠR / n^(d + 1), with products over the d views. The
    mean of a sum over distinct rows is the number of terms times the product of each view's mean
    term. The terms cancel to order 1/n², so they are added in rational arithmetic.
    """
    d, n = diagonals.shape
    views = list(map(_compute_rational_sums, diagonals, row_sums, squared_norms))

    def compute_mean(distinct_rows: int, view_sums: Iterable[Fraction]) -> Fraction:
        return Fraction(math.prod(view_sums)) / math.perm(n, distinct_rows) ** (d - 1)

    pair_weight = Fraction(1, n**2)
    row_weights = {"D": pair_weight, "R": Fraction(-2, n ** (d + 1))}
    mean = pair_weight * compute_mean(2, (v["O"] for v in views))
    second_moment = pair_weight**2 * (
        2 * compute_mean(2, (v["Q"] for v in views))
        + 4 * compute_mean(3, (v["OO"] - v["Q"] for v in views))
        + compute_mean(4, (v["O"] ** 2 - 4 * v["OO"] + 2 * v["Q"] for v in views))
    )
    for term, weight in row_weights.items():
        mean += weight * compute_mean(1, (v[term] for v in views))
        with_pairs = 2 * compute_mean(2, (v["O" + term] for v in views))
        with_pairs += compute_mean(3, (v["O"] * v[term] - 2 * v["O" + term] for v in views))
        second_moment += 2 * weight * pair_weight * with_pairs
        for other, other_weight in row_weights.items():
            with_rows = compute_mean(1, (v[term + other] for v in views))
            with_rows += compute_mean(2, (v[term] * v[other] - v[term + other] for v in views))
            second_moment += weight * other_weight * with_rows
    constant = math.prod(v["R"] / n**2 for v in views)
    return float(mean + constant), float(second_moment - mean**2)


def _compute_rational_sums(
    diagonal: np.ndarray, row_sums: np.ndarray, squared_norm: float
) -> dict[str, Fraction]:
    """Return one view's sums, keyed by the letters of `compute_joint_moments`.

    "D", "O" and "R" are the sums of the diagonal, of the off-diagonal row sums and of the row
    sums. Two letters are the dot product of those vectors, and "Q" is the sum of O².
    """
    vectors = np.array([diagonal, row_sums - diagonal])
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    combinations = np.array([[1, 0], [0, 1], [1, 1]], object)  # R = D + O.
    totals = combinations @ to_fractions(vectors.sum(axis=1))
    products = combinations @ to_fractions(vectors @ vectors.T) @ combinations.T
    sums = dict(zip("DOR", totals, strict=True))
    sums |= {"DOR"[i] + "DOR"[j]: product for (i, j), product in np.ndenumerate(products)}
    return sums | {"Q": Fraction(squared_norm) - sums["DD"]}


def compute_null_covariance(
    means: np.ndarray, scatters: list[np.ndarray], n_samples: int
) -> np.ndarray:
    """Return the permutation covariance of the mean of the views' elementwise product.

    It is Π(M + C) / n + (1 - 1/n) Π(M - C / (n - 1)) - ΠM elementwise, for each view's M = μμᵀ and
    covariance C. The terms of order 0 and 1 in C cancel, and are omitted for accuracy.
    """
    n, covariance = n_samples, np.zeros_like(scatters[0])
    for weight, scatter_factor in (1 / n, 1 / n), (1 - 1 / n, -1 / (n * (n - 1))):
        zeroth_order = np.ones_like(covariance)
        first_order, higher_orders = np.zeros((2, *covariance.shape))
        for mean, scatter in zip(means, scatters, strict=True):
            m, c = np.outer(mean, mean), scatter_factor * scatter
            higher_orders = higher_orders * (m + c) + first_order * c
            first_order = first_order * m + zeroth_order * c
            zeroth_order = zeroth_order * m
        covariance += weight * higher_orders
    return covariance
