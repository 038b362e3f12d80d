"""Random numbers that depend only on the seed, their purpose and the sample index."""

import zlib

import numpy as np


def make_generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return an independent random stream for each combination of `purpose` and `keys`.

    `purpose` is hashed into the seed, so renaming one changes the results of a method.
    """
    spawn_key = (zlib.crc32(purpose.encode()), *keys)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


def draw_row_uniforms(indices: np.ndarray, seed: int, purpose: str, *keys: int) -> np.ndarray:
    """Draw a number in [0, 1) for each sample index by SplitMix64, independently of the blocks."""
    initial_state = make_generator(seed, purpose, *keys).integers(2**64, dtype=np.uint64)
    bits = indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + initial_state
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def draw_subsample(n_samples: int, size: int, seed: int, purpose: str = "subsample") -> np.ndarray:
    """Draw `min(size, n_samples)` distinct sample indices, sorted."""
    if size >= n_samples:
        return np.arange(n_samples)
    return np.sort(make_generator(seed, purpose).choice(n_samples, size, replace=False))


def assign_folds(
    indices: np.ndarray, *, n: int, n_folds: int, seed: int, contiguous: bool
) -> np.ndarray:
    """Return the fold of each index among `n` samples. Fold sizes differ by at most 1.

    Each group of `n_folds` consecutive samples is assigned round-robin from a random fold, so
    sorted or periodic samples are distributed evenly.
    """
    if contiguous:
        return indices * n_folds // n
    first_folds = draw_row_uniforms(indices // n_folds, seed, "folds") * n_folds
    return (indices + first_folds.astype(np.int64)) % n_folds
