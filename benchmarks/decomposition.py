"""`ica` compared with FastICA and Picard at their defaults, on the same data.

The cases of `extract_features` are in `benchmarks.manifold`, with the other kernel embeddings.
"""

import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from picard import picard
from sklearn.decomposition import FastICA

import daskdep
from benchmarks.harness import (
    PeakMonitor,
    Row,
    format_seconds,
    make_overhead_row,
    measure_best_times,
    start_workers,
    write_store,
)
from tests.unit.methods.decomposition.mixtures import (
    add_outliers,
    compute_amari_error,
    compute_cramer_rao_bound,
    draw_ar1_sources,
    draw_mixing_matrix,
    draw_mixture,
    draw_source,
    find_period,
    load_densities,
)

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def fit_daskdep(x, **parameters):
    return daskdep.ica(x, **parameters)["x/unmixing"].to_numpy()


def fit_fastica(x):
    with warnings.catch_warnings(action="ignore"):
        return FastICA(random_state=0).fit(x).components_


def fit_picard(x):
    with warnings.catch_warnings(action="ignore"):
        whitening, rotation, _ = picard(x.T, random_state=0)
    return rotation @ whitening


def iter_mixtures(n_sources, n_samples, count):
    """Yield x, the mixing matrix, the densities and the generator of each replicate."""
    densities = load_densities(DATA_DIRECTORY)
    for index in range(count):
        rng = np.random.default_rng([2002, n_sources, n_samples, index])
        yield *draw_mixture(densities, n_sources, n_samples, rng), rng


def compute_errors(x, mixing, **parameters):
    unmixings = fit_daskdep(x, **parameters), fit_fastica(x), fit_picard(x)
    return [compute_amari_error(unmixing, mixing) for unmixing in unmixings]


def make_error_row(case, errors, bound=None):
    error, *baselines = 100 * np.mean(errors, axis=0)
    ratio = f"{error / min(baselines):.2f}× the better baseline's"
    ratio += f"; {error / (100 * bound):.2f}× the Cramér-Rao bound" if bound else ""
    comparison = "FastICA: {:.2f}; Picard: {:.2f}".format(*baselines)
    return Row(f"{case}, Amari × 100", f"{error:.2f}", comparison, ratio)


def case_accuracy(scratch):
    sizes = (2, 1000, 200), (4, 4000, 100), (8, 40_000, 48), (16, 40_000, 24)
    for n_sources, n_samples, count in sizes:
        errors, bounds = [], []
        for x, mixing, densities, _ in iter_mixtures(n_sources, n_samples, count):
            errors.append(compute_errors(x, mixing))
            bounds.append(compute_cramer_rao_bound(densities, n_samples))
        case = f"{n_sources} × {n_samples:,}, {count} replicates"
        yield make_error_row(case, errors, np.mean(bounds))


def case_stages(scratch):
    for parameters in {"refine": False}, {"kernel": "laplace"}:
        mixtures = iter_mixtures(8, 40_000, 48)
        errors = [compute_errors(x, mixing, **parameters) for x, mixing, *_ in mixtures]
        yield make_error_row(f"8 × 40,000, {parameters}", errors)


def case_restarts(scratch):
    """A run succeeds if it is closer to the best run than the best run is to the truth."""
    for n_sources, n_samples, count in (4, 1000, 20), (8, 4000, 12), (16, 40_000, 4):
        successes = []
        for x, mixing, *_ in iter_mixtures(n_sources, n_samples, count):
            runs = [
                fit_daskdep(x, seed=seed, n_restarts=n_restarts)
                for n_restarts in (4, 1)
                for seed in range(10)
            ]
            best = min(runs, key=partial(compute_amari_error, mixing=mixing))
            best_error, best_mixing = compute_amari_error(best, mixing), np.linalg.inv(best)
            successes.append([compute_amari_error(run, best_mixing) < best_error for run in runs])
        default_rate, single_rate = np.reshape(successes, (count, 2, 10)).mean(axis=(0, 2))
        case = f"{n_sources} × {n_samples:,}, success rate of {10 * count} runs"
        yield Row(case, f"{default_rate:.1%}", f"n_restarts=1: {single_rate:.1%}")


def case_outliers(scratch):
    for n_sources, magnitude in (2, 5), (4, 5), (4, 1000):
        errors = [
            compute_errors(add_outliers(x, 25, rng, magnitude), mixing)
            for x, mixing, _, rng in iter_mixtures(n_sources, 1000, 100)
        ]
        yield make_error_row(f"{n_sources} × 1,000, 25 outliers at ±{magnitude}", errors)


def case_signals(scratch):
    cocktail = np.load(DATA_DIRECTORY / "cocktail" / "jss_mixture.npz")
    for lags in 0, 4:
        errors = [compute_errors(cocktail["mixtures"], cocktail["mixing"], lags=lags)]
        yield make_error_row(f"cocktail, lags={lags}", errors)
    errors = []
    for rng in map(np.random.default_rng, range(24)):
        sources = draw_ar1_sources([0.9, 0.5, 0, -0.6], 10_000, rng)
        mixing = draw_mixing_matrix(4, rng)
        errors.append(compute_errors(sources @ mixing.T, mixing, lags=1))
    yield make_error_row("Gaussian AR(1), 4 × 10,000, lags=1", errors)
    leads = pd.read_csv(DATA_DIRECTORY / "foetal_ecg" / "foetal_ecg.csv")
    periods = list(map(find_period, daskdep.ica(leads)["sources"].to_numpy().T))
    yield Row("fetal ECG, period of each source", str(periods), "fetus: 112; mother: 184-187")


def case_speed(scratch):
    solvers = fit_daskdep, fit_fastica, fit_picard
    for n_sources, n_samples, count in (8, 40_000, 8), (8, 400_000, 2):
        times = [
            measure_best_times(*(partial(fit, x) for fit in solvers), repeats=2)[0]
            for x, *_ in iter_mixtures(n_sources, n_samples, count)
        ]
        seconds, *baselines = np.mean(times, axis=0)
        case = f"{n_sources} × {n_samples:,}, mean of {count} replicates"
        for name, baseline_seconds in zip(("FastICA", "Picard"), baselines, strict=True):
            yield make_overhead_row(case, seconds, name, baseline_seconds)


def case_scale(scratch):
    densities = (2 * load_densities(DATA_DIRECTORY))[:32]
    mixing = draw_mixing_matrix(32, np.random.default_rng(0))

    def make_block(rng, row_count):
        sources = np.column_stack([draw_source(density, row_count, rng) for density in densities])
        return {"x": sources @ mixing.T}

    for n_samples in 50_000, 500_000, 5_000_000:
        location = write_store(scratch / f"{n_samples}.zarr", make_block, n_samples, 50_000)["x"]
        with start_workers() as client, PeakMonitor(client) as peak:
            start = time.perf_counter()
            result = daskdep.ica(location)
            elapsed = time.perf_counter() - start
        yield Row(
            f"32 × {n_samples:,} from Zarr, two 1 GB workers, Amari × 100",
            f"{100 * compute_amari_error(result['x/unmixing'], mixing):.3f}",
            f"Cramér-Rao bound: {100 * compute_cramer_rao_bound(densities, n_samples):.3f}",
            f"{format_seconds(elapsed)}, {result['n_iter'].item()} iterations, "
            f"peak {peak.megabytes:.0f} MB, {peak.spilled} bytes spilled",
        )
