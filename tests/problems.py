"""A synthetic problem with a known structure for every method, with any number of rows.

| array | content |
|---|---|
| `kind` | One of five classes, whose centers lie in three latent dimensions |
| `x`, `y`, `z` | Noisy linear maps of the latent variables |
| `turned` | `x` rotated, with noise, in reverse row order |
| `counts` | Poisson counts whose rates depend on the class |
| `mixed` | Linear mixtures of twelve independent non-Gaussian sources |
| `roll` | A Swiss roll |

The array names seed the random streams, so renaming one changes its values.
"""

from typing import NamedTuple

import numpy as np

BLOCK_ROWS = 25_000
_rng = np.random.default_rng(12)
CENTERS = 2.5 * np.linalg.qr(_rng.standard_normal((5, 5)))[0][:, :3] * np.sqrt(5 / 3)
LOADINGS = {
    name: _rng.standard_normal((3, feature_count))
    for name, feature_count in {"x": 28, "y": 18, "z": 11}.items()
}
TOPICS = _rng.dirichlet(np.full(48, 0.4), 5)
MIXING = _rng.standard_normal((12, 12))
ROTATION = np.linalg.qr(_rng.standard_normal((28, 28)))[0]


class SyntheticProblem(NamedTuple):
    """The names of a method's input arrays, in order, and the row count of its large benchmark."""

    views: tuple[str, ...]
    rows: int = 400_000


PROBLEMS = {
    "cca": SyntheticProblem(("x", "y")),
    "gcca": SyntheticProblem(("x", "y", "z")),
    "fuse": SyntheticProblem(("x", "y", "z")),
    "sparse_cca": SyntheticProblem(("x", "y")),
    "kernel_cca": SyntheticProblem(("x", "y")),
    "deca": SyntheticProblem(("x", "y")),
    "probabilistic_cca": SyntheticProblem(("x", "y")),
    "bayesian_cca": SyntheticProblem(("x", "y")),
    "gfa": SyntheticProblem(("x", "y", "z")),
    "local_cca": SyntheticProblem(("x", "y"), 10_000),
    "hsic": SyntheticProblem(("x", "y")),
    "dependence": SyntheticProblem(("x", "y")),
    "select_features": SyntheticProblem(("x", "kind")),
    "ica": SyntheticProblem(("mixed",)),
    "kernel_sort": SyntheticProblem(("x", "turned"), 5_000),
    "hsic_clustering": SyntheticProblem(("x",)),
    "extract_features": SyntheticProblem(("x", "kind")),
    "unfold": SyntheticProblem(("roll",), 40_000),
    "learning_metric": SyntheticProblem(("x", "kind"), 1_000),
    "sammon": SyntheticProblem(("x", "kind"), 50_000),
    "som": SyntheticProblem(("x", "kind")),
    "discriminative_clustering": SyntheticProblem(("x", "kind")),
    "informative_components": SyntheticProblem(("x", "kind")),
    "dependency_clustering": SyntheticProblem(("x", "y")),
    "associative_clustering": SyntheticProblem(("x", "y")),
    "information_bottleneck": SyntheticProblem(("counts",)),
    "gaussian_bottleneck": SyntheticProblem(("x", "y")),
    "constrained_clustering": SyntheticProblem(("x",)),
}


def _make_block(name, block_index):
    shared_rng = np.random.default_rng(block_index)
    rng = np.random.default_rng([block_index, *name.encode()])
    classes = shared_rng.integers(5, size=BLOCK_ROWS)
    latent = CENTERS[classes] + 0.5 * shared_rng.standard_normal((BLOCK_ROWS, 3))
    if name == "kind":
        return classes
    if name == "counts":
        return rng.poisson(30 * TOPICS[classes]).astype(np.int32)
    if name == "mixed":
        shape = (BLOCK_ROWS, 4)
        sources = rng.laplace(size=shape), rng.random(shape), rng.exponential(size=shape)
        return np.hstack(sources) @ MIXING
    if name == "roll":
        angle, height = np.pi * np.sqrt(rng.uniform(2.25, 20, BLOCK_ROWS)), rng.random(BLOCK_ROWS)
        return np.column_stack([angle * np.cos(angle), 21 * height, angle * np.sin(angle)])
    if name == "turned":
        noise = 0.1 * rng.standard_normal((BLOCK_ROWS, 28))
        return _make_block("x", block_index) @ ROTATION + noise
    return latent @ LOADINGS[name] + rng.standard_normal((BLOCK_ROWS, LOADINGS[name].shape[1]))


def _append_noisy_copies(values, width_factor, block_index):
    """Multiply the feature count by `width_factor`, with independent noise in each copy."""
    if width_factor == 1 or values.ndim == 1:
        return values
    rng = np.random.default_rng([block_index, values.shape[1]])
    copies = np.tile(values, width_factor - 1)
    noisy_copies = rng.poisson(copies) if values.dtype.kind == "i" else rng.normal(copies)
    return np.hstack([values, noisy_copies.astype(values.dtype)])


def make_values(name, row_count, dtype=np.float32, width_factor=1):
    """Return the first `row_count` rows of the array `name`."""
    blocks = (
        _append_noisy_copies(_make_block(name, index)[: row_count - start], width_factor, index)
        for index, start in enumerate(range(0, row_count, BLOCK_ROWS))
    )
    values = np.concatenate(
        [block.astype(dtype) if block.dtype.kind == "f" else block for block in blocks]
    )
    return values[::-1] if name == "turned" else values
