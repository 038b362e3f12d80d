"""The number of dimensions that several views share: the test of Klami (2008), section 4.1.1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, cycle

import numpy as np

from daskdep.methods.canonical._eigenproblem import (
    CrossCovariances,
    WhitenedViews,
    compute_leading_eigenpairs,
    compute_shrinkages,
    count_max_components,
)
from daskdep.methods.canonical._model import CcaModel
from daskdep.methods.canonical._permutation import select_evenly_spaced, whiten_sample
from daskdep.methods.canonical._significance import (
    choose_test_subsample_size,
    has_gaussian_null,
    prepare_model_samples,
    run_permutation_test,
)
from daskdep.methods.canonical._step_down import SignificanceResult, make_untested_step_notes
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.linear import MIN_DIVISOR
from daskdep.stats.resampling import combine_p_values
from daskdep_workers.patterns import run_replicates

MAX_TESTED_RIDGES = 3
MIN_NULL_DRAWS = 49
SPARE_ORDER_COUNT = 3
MIN_TAIL_PERMUTATIONS = 4
"""The expected number of permutations beyond the critical value of the step-down test."""
MAX_DENSE_EIGENSOLVER_ORDER = 600
LANCZOS_STEPS = 64

type DrawNullViews = Callable[[np.random.Generator], list[np.ndarray]]
"""Draws independent views with orthonormal columns."""


def run_dimension_test(model: CcaModel, alpha: float) -> SignificanceResult:
    """Return the p-values of the dimensions that are significant at level `alpha`.

    For dependent rows, and for a subspace of each view, the step-down test decides on the model's
    components. If all are significant, the randomization test of the residualized rows continues.
    """
    solver, seed = model.solver, model.solver.data.options.seed
    if draw_views := _choose_null_views(model):
        ridges = model.ridge_candidates
        p_values = _run_randomization_test(model.whitened, ridges, draw_views, alpha, seed)
        return SignificanceResult(p_values[p_values <= alpha], {}, [])
    min_permutations = math.ceil(MIN_TAIL_PERMUTATIONS / alpha)
    p_values, chosen, notes = run_permutation_test(
        model, model.n_components, None, min_permutations=min_permutations
    )
    # The result has no entries for the steps that were not run.
    skipped_notes = make_untested_step_notes(p_values)
    notes = [note for note in notes if note not in skipped_notes]
    if p_values[-1] <= alpha and len(p_values) < count_max_components(model.whitened.ranks):
        if solver.is_exact:
            later = _test_residualized_rows(model, alpha)[len(p_values) :]
            p_values = np.maximum.accumulate(np.append(p_values, later))
        else:
            notes.append(
                f'solver="randomised" tests {len(p_values)} dimensions, and all are significant. '
                "Pass n_components for more."
            )
    return SignificanceResult(p_values[p_values <= alpha], chosen, notes)


def _test_residualized_rows(model: CcaModel, alpha: float) -> np.ndarray:
    """Run the randomization test at each level of the resampling scheme."""
    solver = model.solver.enlarge_subsample(choose_test_subsample_size(model.solver.inputs, None))
    samples, relative_ridges = prepare_model_samples(model, solver)
    by_level = np.full((len(samples), count_max_components(model.whitened.ranks)), np.nan)
    for row, sample in zip(by_level, samples, strict=True):
        # The views keep their random values in the nuisance directions, to stay exchangeable.
        with_nuisance = replace(sample, nuisance=sample.nuisance[:, :0])
        views, whitened, ridges = whiten_sample(with_nuisance, relative_ridges)
        draw_views = partial(_permute_views, replace(sample, views=views))
        level, seed = alpha / len(samples), solver.scheme.seed
        p_values = _run_randomization_test(whitened, ridges, draw_views, level, seed)
        row[: len(p_values)] = p_values
    return combine_p_values(by_level)


def _choose_null_views(model: CcaModel) -> DrawNullViews | None:
    """Shuffle the data, because outliers that coincide by chance give large eigenvalues.

    With covariates, or if not all rows are in memory, draw Gaussian views if the tails allow it.
    Neither null holds for imputed values, which lower the variance of the same rows in all views.
    """
    solver, whitened = model.solver, model.whitened
    if not solver.has_independent_rows or solver.data.has_imputed_values:
        return None
    if whitened.n_samples == solver.data.n_samples and (
        rows := solver.compute_whitened_rows(whitened)
    ):
        return partial(_shuffle_views, rows)
    if has_gaussian_null(model):
        return partial(_draw_gaussian_views, whitened.ranks, whitened.n_samples - 1)
    return None


def _run_randomization_test(
    whitened: WhitenedViews, ridges: np.ndarray, draw_views: DrawNullViews, alpha: float, seed: int
) -> np.ndarray:
    """Compare each eigenvalue with the largest eigenvalue of independent views.

    Like the data, each draw uses the candidate ridge that maximizes its standardized eigenvalue.
    The data counts in that standardization as a draw does, which keeps the test exact.
    """
    ridges = select_evenly_spaced(ridges, MAX_TESTED_RIDGES)
    shrinkages = compute_shrinkages(whitened, ridges)
    observed, _ = compute_leading_eigenpairs(
        whitened.cross_covariances, shrinkages, count_max_components(whitened.ranks)
    )
    draws = run_replicates(
        partial(_draw_null_eigenvalues, draw_views, shrinkages),
        max(math.ceil(1 / alpha) - 1, MIN_NULL_DRAWS),
        name="randomise",
        seed=seed,
        flops_per_replicate=max(sum(whitened.ranks) ** 3, 1e6),
    )
    values = np.array([[eigenvalues, *draws] for eigenvalues in observed.T])
    values -= values.mean(axis=1, keepdims=True)
    statistics = (values / values.std(axis=1, keepdims=True).clip(MIN_DIVISOR)).max(axis=2)
    return np.maximum.accumulate((statistics >= statistics[:, :1]).mean(axis=1))


def _draw_null_eigenvalues(
    draw_views: DrawNullViews, shrinkages: list[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    views = draw_views(rng)
    cross = {(i, j): views[i].T @ views[j] for i, j in combinations(range(len(views)), 2)}
    return compute_largest_eigenvalues(cross, shrinkages, rng)


def _shuffle_views(whitened_rows: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    return [view[rng.permutation(len(view))] / np.sqrt(len(view) - 1) for view in whitened_rows]


def _permute_views(sample: ExchangeableSample, rng: np.random.Generator) -> list[np.ndarray]:
    """Give the views distinct orders: a short series has so few that two would often coincide."""
    orders = sample.draw_permutations(rng, len(sample.views) + SPARE_ORDER_COUNT)
    distinct = cycle({order.tobytes(): order for order in orders}.values())
    return [view[next(distinct)] for view in sample.views]


def _draw_gaussian_views(ranks: list[int], dof: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Use Bartlett's decomposition, whose factor has the scatter matrix of `dof` Gaussian rows."""
    factor = np.triu(rng.standard_normal((min(dof, sum(ranks)), sum(ranks))), 1)
    np.fill_diagonal(factor, np.sqrt(rng.chisquare(dof - np.arange(len(factor)))))
    return [np.linalg.qr(view)[0] for view in np.hsplit(factor, np.cumsum(ranks)[:-1])]


def compute_largest_eigenvalues(
    cross_covariances: CrossCovariances, shrinkages: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return the largest eigenvalue for each ridge; if large, by Lanczos on all ridges at once."""
    shrinkage, offsets = np.hstack(shrinkages), np.cumsum([part.shape[1] for part in shrinkages])
    if offsets[-1] <= MAX_DENSE_EIGENSOLVER_ORDER:
        return compute_leading_eigenpairs(cross_covariances, shrinkages, 1)[0][:, 0]
    vector, previous = rng.standard_normal(shrinkage.shape), np.zeros(shrinkage.shape)
    vector /= np.linalg.norm(vector, axis=1, keepdims=True)
    tridiagonal = np.zeros((len(shrinkage), LANCZOS_STEPS + 1, LANCZOS_STEPS))
    for step in range(LANCZOS_STEPS):
        image = np.zeros(shrinkage.shape)
        parts, image_parts = (
            np.hsplit(array, offsets[:-1]) for array in (vector * shrinkage, image)
        )
        for (i, j), block in cross_covariances.items():
            image_parts[i] += (block @ parts[j].T).T
            image_parts[j] += parts[i] @ block
        image = image * shrinkage - previous
        tridiagonal[:, step, step] = (image * vector).sum(axis=1)
        image -= tridiagonal[:, step, step, None] * vector
        tridiagonal[:, step + 1, step] = np.linalg.norm(image, axis=1)
        norm = tridiagonal[:, step + 1, step, None]
        vector, previous = image / np.maximum(norm, MIN_DIVISOR), norm * vector
    return np.linalg.eigvalsh(tridiagonal[:, :-1])[:, -1]
