"""Sets with known matches, on which the confidence of `kernel_sort` is fitted and validated."""

from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import daskdep
from daskdep.methods.manifold._confidence import compute_predictors
from tests.unit.methods.manifold.reference import make_rotated_copy

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


class SortingProblem(NamedTuple):
    """Row i of x matches row i of y for i < `n_true`. No other row has a true match."""

    x: np.ndarray
    y: np.ndarray
    n_true: int


class SortingEvaluation(NamedTuple):
    """Each array has one row for each row of x."""

    is_correct: np.ndarray
    confidence: np.ndarray
    predictors: np.ndarray


def evaluate_problem(problem):
    order = np.random.default_rng(1).permutation(len(problem.y))
    with mock.patch(
        f"{compute_predictors.__module__}.compute_predictors", wraps=compute_predictors
    ) as spy:
        result = daskdep.kernel_sort(problem.x, problem.y[order], scale=False)
    indices = np.arange(len(problem.x))
    is_correct = (order[result["match"]] == indices) & (indices < problem.n_true)
    predictors = compute_predictors(*spy.call_args.args)
    return SortingEvaluation(is_correct, result["confidence"].to_numpy(), predictors)


def simulate_problem(seed):
    """Draw a problem with a random size, distribution, distortion, noise and overlap."""
    rng = np.random.default_rng(seed)
    size = int(np.exp(rng.uniform(*np.log((1100, 3000) if seed % 8 == 7 else (15, 400)))))
    n_features = int(np.exp(rng.uniform(0, np.log(80))))
    shape = (2 * size, n_features)
    distributions = [
        rng.standard_normal(shape),
        rng.exponential(size=shape),
        rng.standard_t(3, shape),
        3.5 * rng.random(shape),
        rng.standard_normal(shape)
        + 2 * rng.standard_normal((5, n_features))[rng.choice(5, 2 * size)],
    ]
    x = distributions[rng.integers(5)] / np.arange(1, n_features + 1) ** rng.uniform(0, 0.8)
    y = x
    if (distortion := rng.integers(4)) == 2:
        y = x * np.exp(0.3 * rng.standard_normal(n_features))
    elif distortion == 3:
        weights = rng.standard_normal((n_features, 4 * n_features))
        y = np.tanh(x @ weights / np.sqrt(x.var(axis=0).sum()))
    y = make_rotated_copy(y, min(n_features / 8, 1.2) * np.exp(rng.uniform(np.log(0.05), 0)), rng)
    x_row_count = size if rng.random() < 0.75 else int(size * rng.uniform(0.6, 1))
    n_true = int(x_row_count * rng.choice([1, rng.uniform(0.6, 1), 0], p=[0.65, 0.15, 0.2]))
    y = np.vstack([y[:n_true], y[size : 2 * size - n_true]])
    return SortingProblem(x[:x_row_count], y, n_true)


def iter_real_problems():
    """Yield the validation problems, with and without true matches."""
    rng = np.random.default_rng(0)
    images = np.load(DATA_DIRECTORY / "ks_images" / "images.npz")["images"].astype(float)
    digits = rng.permutation(np.load(DATA_DIRECTORY / "usps" / "usps.npz")["X_train"]) / 1000
    mfeat, order = np.load(DATA_DIRECTORY / "mfeat" / "mfeat.npz"), rng.permutation(2000)
    words = rng.permutation(np.load(DATA_DIRECTORY / "news20" / "w100.npz")["X"]).astype(float)
    pairs = [
        (images[:, :, :20], images[:, :, 20:]),  # Left and right halves.
        (digits[:, :8], digits[:, 8:]),  # Upper and lower halves.
        (digits[:, :, ::2], digits[:, :, 1::2]),  # Alternate columns.
        (digits, np.roll(digits, 2, axis=1)[:, 4:]),  # Shifted and cropped.
        (words, make_rotated_copy(words, 0.7, rng)),
        *((mfeat["pix"][order], mfeat[view][order]) for view in ("kar", "fac", "zer")),
    ]
    for x, y in pairs:
        for size in (size for size in (60, 150, 320, 1500) if size <= len(x)):
            yield SortingProblem(x[:size], y[:size], size)
            if 2 * size <= len(x):
                yield SortingProblem(x[:size], y[size : 2 * size], 0)
