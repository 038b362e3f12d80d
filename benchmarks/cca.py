"""Plain CCA: in memory, from Zarr, on small workers, and as a job."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr

import daskdep
from benchmarks.harness import (
    COMMAND,
    PeakMonitor,
    Row,
    format_seconds,
    make_overhead_row,
    make_paired_block,
    make_speedup_row,
    measure_best_times,
    start_workers,
    write_store,
)

CHUNK_ROWS = 20_000


def case_memory(directory):
    from cca_zoo.linear import CCA

    x, y = make_paired_block(np.random.default_rng(0), 200_000).values()
    joint = np.hstack([x, y])
    (daskdep_seconds, peer_seconds, gram), (result, model, _) = measure_best_times(
        lambda: daskdep.cca(x, y, n_components=3, scores=False),
        lambda: CCA(3).fit([x, y]),
        lambda: joint.T @ joint,
        repeats=5,
    )
    first = [scores[:, 0] for scores in model.transform([x, y])]
    np.testing.assert_allclose(result["correlation"][0], np.corrcoef(first)[0, 1], atol=1e-6)
    yield make_speedup_row(
        "200,000 × (100 + 100) in memory", daskdep_seconds, "cca-zoo", peer_seconds
    )
    yield make_overhead_row("the same", daskdep_seconds, "the Gram product", gram)


def case_small(directory):
    x, y = make_paired_block(np.random.default_rng(0), 50, 10).values()
    (call, start), _ = measure_best_times(
        lambda: daskdep.cca(x, y),
        lambda: subprocess.run([*COMMAND, "--help"], check=True, capture_output=True),
    )
    yield Row("50 × (10 + 10), with the ridge search and scores", format_seconds(call))
    yield Row("`daskdep --help`", format_seconds(start))


def read_all_chunks(paths):
    arrays = [zarr.open_array(path) for path in paths]
    with ThreadPoolExecutor(dask.system.CPU_COUNT) as pool:
        for array in arrays:
            list(
                pool.map(lambda index, array=array: len(array.blocks[index]), range(array.nchunks))
            )


def compute_covariances_with_dask(paths):
    """Compute the covariances in one pass with plain dask.array."""
    x, y = map(da.from_zarr, paths)
    return dask.compute(x.T @ x, x.T @ y, y.T @ y, x.sum(axis=0), y.sum(axis=0))


def fit_lazy_xeofs(paths):
    import xeofs

    x, y = (
        xr.DataArray(da.from_zarr(path), dims=("sample", dim)).assign_coords(
            {"sample": range(zarr.open_array(path).shape[0]), dim: range(100)}
        )
        for path, dim in zip(paths, "ab", strict=True)
    )
    model = xeofs.cross.CCA(n_modes=3, use_pca=False, compute=False, check_nans=False)
    model.fit(x, y, "sample")
    return dask.compute(*model.components())


def case_zarr(directory):
    paths = write_store(directory / "in.zarr", make_paired_block, 1_000_000, CHUNK_ROWS).values()
    joint = np.random.default_rng(0).standard_normal((100_000, 200))
    (daskdep_seconds, read, gram, dask_seconds), _ = measure_best_times(
        lambda: daskdep.cca(*paths, n_components=3, scores=False),
        partial(read_all_chunks, paths),
        lambda: [joint.T @ joint for _ in range(10)],
        partial(compute_covariances_with_dask, paths),
    )
    (peer_seconds,), _ = measure_best_times(partial(fit_lazy_xeofs, paths), repeats=1)
    yield make_speedup_row(
        "1,000,000 × (100 + 100) from zstd Zarr", daskdep_seconds, "xeofs, lazy", peer_seconds
    )
    yield make_speedup_row("the same", daskdep_seconds, "covariances in `dask.array`", dask_seconds)
    yield make_overhead_row(
        "the same", daskdep_seconds, "the bare read plus the Gram product", read + gram
    )


def case_bounded(directory):
    """Measure peak memory on two workers of 1 GB, with scores, at 0.8 GB and at 8 GB."""
    measurements = []
    for n_samples in (500_000, 5_000_000):
        paths = write_store(
            directory / f"{n_samples}.zarr", make_paired_block, n_samples, CHUNK_ROWS
        ).values()
        with start_workers() as client, PeakMonitor(client) as peak:
            submit_job = partial(
                daskdep.submit,
                "cca",
                *paths,
                out=directory / f"out-{n_samples}.zarr",
                scheduler=client,
            )
            (seconds,), _ = measure_best_times(
                lambda submit=submit_job: submit().result(), repeats=1
            )
        measurements.append((seconds, peak.megabytes))
        memory = f"peak {peak.megabytes:.0f} MB, {peak.spilled:.0f} bytes spilled"
        summary = f"{format_seconds(seconds)}, {memory}"
        time_ratio, memory_ratio = np.divide(measurements[-1], measurements[0])
        growth = f"{time_ratio:.1f}× the time, {memory_ratio:.2f}× the memory"
        comparison = ("a tenth of the rows", growth) if len(measurements) > 1 else ()
        yield Row(
            f"{n_samples * 1600 / 1e9:g} GB job with scores, two 1 GB workers", summary, *comparison
        )


def case_jobs(directory):
    small = write_store(
        directory / "small.zarr", partial(make_paired_block, width=10), 1000, 1000
    ).values()
    large = write_store(directory / "large.zarr", make_paired_block, 2_000_000, CHUNK_ROWS).values()
    output_paths = (directory / f"{index}.zarr" for index in count())
    with start_workers() as client:

        def run_job(paths, **parameters):
            address = client.scheduler.address
            daskdep.submit(
                "cca", *paths, out=next(output_paths), scheduler=address, **parameters
            ).wait().require_done()

        run_job(small)
        (small_job_seconds, job_seconds, direct), _ = measure_best_times(
            partial(run_job, small),
            partial(run_job, large, scores=False),
            partial(daskdep.cca, *large, scores=False),
        )
    yield Row(
        "1,000 × (10 + 10) job on a warm cluster, submit to done", format_seconds(small_job_seconds)
    )
    yield make_overhead_row(
        "2,000,000 × (100 + 100) job", job_seconds, "the direct call on that cluster", direct
    )
    for name, paths in ("1,000 × (10 + 10)", small), ("2,000,000 × (100 + 100)", large):
        command = [*COMMAND, "run", "cca", *paths, "--no-scores", "--out", next(output_paths)]
        (seconds,), _ = measure_best_times(
            partial(subprocess.run, command, check=True, capture_output=True), repeats=1
        )
        yield Row(f"`daskdep run` of {name}, from a cold start", format_seconds(seconds))
