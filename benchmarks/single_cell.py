"""Sparse single-cell data: `cca` beside scanpy and cca-zoo, and large jobs from raw counts."""

import time
from functools import partial

import numpy as np
import zarr

import daskdep
from benchmarks.harness import (
    PeakMonitor,
    Row,
    format_seconds,
    make_speedup_row,
    measure_best_times,
    start_workers,
)
from benchmarks.single_cell_data import (
    SHARED_COUNT,
    draw_counts,
    draw_proteins,
    draw_shared_factors,
)
from benchmarks.views import DATA_DIRECTORY
from daskdep import View

PC_COUNT = 50
MAX_COVARIANCE_GENES = 4000
"""With more, the covariance solver of scanpy takes minutes."""
LOG_NORMALIZE = ["normalize_total", "log1p"]


def run_scanpy(genes, proteins, solver):
    import anndata
    import scanpy

    scores = []
    for view, name in ((genes, solver), (proteins, "covariance_eigh")):
        scanpy.pp.pca(cells := anndata.AnnData(view), PC_COUNT, svd_solver=name)
        scores.append(cells.obsm["X_pca"])
    x_basis, y_basis = (np.linalg.qr(view.astype(float))[0] for view in scores)
    return np.linalg.svd(x_basis.T @ y_basis, compute_uv=False)[:SHARED_COUNT]


def case_scanpy(directory, *shapes):
    """Shapes such as 40000x2000. The baseline is the faster solver of scanpy."""
    for shape in shapes or ("40000x2000", "20000x15000", "400000x2000", "200000x15000"):
        cell_count, gene_count = map(int, shape.split("x"))
        shared = draw_shared_factors(cell_count, 0)
        genes, proteins = (
            draw_counts(shared, gene_count, 0.07, 0).log1p(),
            np.log1p(draw_proteins(shared, 100, 0)),
        )
        solvers = (
            ["arpack", "covariance_eigh"] if gene_count <= MAX_COVARIANCE_GENES else ["arpack"]
        )
        (seconds, *peer_times), (result, expected, *_) = measure_best_times(
            partial(daskdep.cca, genes, proteins, n_pcs=PC_COUNT, scale=False),
            *(partial(run_scanpy, genes, proteins, solver) for solver in solvers),
            repeats=2 if genes.nnz < 3e7 else 1,
        )
        difference = np.abs(result["correlation"].to_numpy() - expected).max()
        case = f"cca, {cell_count:,} × ({gene_count:,} + 100), correlations within {difference:.4f}"
        yield make_speedup_row(
            case, seconds, f"scanpy {solvers[np.argmin(peer_times)]}", min(peer_times)
        )


def case_pbmc(directory):
    """Variable genes against proteins, fitted to 3,000 cells and tested on the others."""
    import anndata
    from cca_zoo.linear import RidgeCCA
    from scipy.sparse import csr_array

    cells = anndata.read_h5ad(DATA_DIRECTORY / "pbmc_citeseq" / "pbmc_5k.h5ad")
    counts = csr_array(cells.X)
    normalized = csr_array(counts * (1e4 / counts.sum(axis=1)[:, None]).astype("f4")).log1p()
    genes = normalized[:, cells.var["highly_variable"].to_numpy()]
    proteins = np.log1p(np.asarray(cells.obsm["protein"], float))
    train, test = np.split(np.random.default_rng(0).permutation(len(proteins)), [3000])
    x, y = genes[train], proteins[train]
    (*times, peer_seconds), (*results, peer) = measure_best_times(
        lambda: daskdep.cca(x, y, scale=False),
        lambda: daskdep.cca(x, y, scale=False, n_pcs=PC_COUNT),
        lambda: RidgeCCA(10, shrinkage=[0.7, 0.01]).fit([x.toarray(), y]),
        repeats=2,
    )

    def compute_test_correlation(scores):
        return np.mean(
            [np.corrcoef(*pair)[0, 1] for pair in zip(*map(np.transpose, scores), strict=True)]
        )

    peer_correlation = compute_test_correlation(
        peer.transform([genes[test].toarray(), proteins[test]])
    )
    for name, seconds, result in zip(("defaults", "n_pcs=50"), times, results, strict=True):
        scores = daskdep.transform(result, x=genes[test], y=proteins[test])
        correlation = compute_test_correlation(
            [scores[f"{view}/scores"].to_numpy() for view in "xy"]
        )
        library = f"cca-zoo, r = {peer_correlation:.3f}"
        yield make_speedup_row(
            f"cca, pbmc_citeseq, {name}, r = {correlation:.3f}", seconds, library, peer_seconds
        )


def write_counts(path, shared, feature_count, density):
    """Store counts as a CSR group, drawn in batches of cells."""
    group = zarr.create_group(path)
    shape = [len(shared), feature_count]
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    arrays = {
        name: group.create_array(name, shape=(0,), chunks=(2**19,), dtype=dtype)
        for name, dtype in (("data", "f4"), ("indices", "i4"))
    }
    row_sizes = [[0]]
    for seed, rows in enumerate(
        np.array_split(shared, max(len(shared) * feature_count // 2**28, 1))
    ):
        counts = draw_counts(rows, feature_count, density, seed)
        arrays["data"].append(counts.data)
        arrays["indices"].append(counts.indices)
        row_sizes.append(np.diff(counts.indptr))
    group.create_array("indptr", data=np.concatenate(row_sizes).cumsum(), chunks=(2**16,))
    return str(path), arrays["data"].shape[0]


def measure_job(case, views, shared, out):
    with start_workers(2, "2GB") as client, PeakMonitor(client) as peak:
        start = time.perf_counter()
        result = daskdep.submit("cca", *views, out=out, scheduler=client, n_pcs=PC_COUNT).result()
        seconds = time.perf_counter() - start
    x_basis, y_basis = (
        np.linalg.qr(each - each.mean(axis=0))[0]
        for each in (result["x/scores"].to_numpy(), shared)
    )
    recovery = np.linalg.svd(x_basis.T @ y_basis, compute_uv=False)
    timing = f"{format_seconds(seconds)}, peak {peak.megabytes:.0f} MB"
    return Row(
        case,
        timing,
        f"correlation with the planted factors {recovery[-1]:.2f} to {recovery[0]:.2f}",
    )


def case_citeseq_job(directory, *cell_counts):
    for cell_count in map(int, cell_counts or (100_000, 1_000_000)):
        shared, store = draw_shared_factors(cell_count, 0), directory / str(cell_count)
        genes, entry_count = write_counts(store / "rna.zarr", shared, 20_000, 0.05)
        zarr.create_array(
            store / "protein.zarr", data=draw_proteins(shared, 200, 0), chunks=(4096, 200)
        )
        views = View(genes, steps=LOG_NORMALIZE), View(store / "protein.zarr", steps=["clr"])
        case = f"cca, {cell_count:,} × (20,000 + 200), {entry_count / 1e6:,.0f} million nonzeros"
        yield measure_job(case, views, shared, store / "out.zarr")


def case_multiome_job(directory, cell_count=100_000):
    shared = draw_shared_factors(int(cell_count), 0)
    genes, gene_entries = write_counts(directory / "rna.zarr", shared, 20_000, 0.05)
    peaks, peak_entries = write_counts(directory / "atac.zarr", shared, 100_000, 0.02)
    millions = (gene_entries + peak_entries) / 1e6
    case = f"cca, {len(shared):,} × (20,000 + 100,000), {millions:,.0f} million nonzeros"
    views = [View(location, steps=LOG_NORMALIZE) for location in (genes, peaks)]
    yield measure_job(case, views, shared, directory / "out.zarr")
