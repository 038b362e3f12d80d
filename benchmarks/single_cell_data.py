"""Synthetic CITE-seq counts with planted factors, generated in blocks of cells."""

import numpy as np
from scipy import sparse

FACTOR_COUNT = 30
SHARED_COUNT = 10
BLOCK_COUNTS = 2**20
TABLE_SIZE = 2**17


def draw_factors(shared, rng):
    private = rng.standard_normal((len(shared), FACTOR_COUNT - SHARED_COUNT))
    return np.hstack([shared, private]).astype(np.float32)


def make_programs(feature_count):
    """Return for each factor a table of features, from which its counts are drawn uniformly."""
    rng = np.random.default_rng(feature_count)
    weights = rng.lognormal(0, 1, feature_count) * rng.gamma(
        0.1, size=(FACTOR_COUNT, feature_count)
    )
    quantiles = (np.arange(TABLE_SIZE) + 0.5) / TABLE_SIZE
    tables = [np.searchsorted(each.cumsum() / each.sum(), quantiles) for each in weights]
    return np.array(tables, np.int32)


def draw_counts(shared, feature_count, density, seed):
    """Return float32 CSR counts: a Poisson mixture of programs, with log-normal activities."""
    programs, rng = make_programs(feature_count), np.random.default_rng([seed, feature_count])
    mean_depth = feature_count * density * (1 + 2 * density)  # Some counts coincide.
    blocks = []
    for rows in np.array_split(shared, max(int(len(shared) * mean_depth) // BLOCK_COUNTS, 1)):
        activities = np.exp(0.5 * draw_factors(rows, rng) - 0.125)
        sizes = rng.poisson(mean_depth / FACTOR_COUNT * activities).T
        cells = np.arange(len(rows), dtype=np.int32) * feature_count
        keys = np.concatenate(
            [
                cells.repeat(size)
                + table[rng.integers(TABLE_SIZE, size=size.sum(), dtype=np.int32)]
                for table, size in zip(programs, sizes, strict=True)
            ]
        )
        keys.sort()
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        counts, keys = np.diff(starts, append=len(keys)).astype(np.float32), keys[starts]
        indptr = np.r_[np.searchsorted(keys, cells), len(keys)].astype(np.int32)
        blocks.append(
            sparse.csr_array((counts, keys % feature_count, indptr), (len(rows), feature_count))
        )
    return sparse.vstack(blocks, format="csr")


def draw_proteins(shared, protein_count, seed):
    loadings = np.random.default_rng(1).normal(0, 0.15, (FACTOR_COUNT, protein_count))
    rng = np.random.default_rng([seed, 1])
    return rng.poisson(np.exp(2 + draw_factors(shared, rng) @ loadings)).astype(np.float32)


def draw_shared_factors(cell_count, seed):
    return np.random.default_rng(seed).standard_normal((cell_count, SHARED_COUNT))
