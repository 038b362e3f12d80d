"""Calibration, accuracy, speed and memory of `hsic`, `dependence` and `select_features`."""

import contextlib
import io
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from scipy import stats
from sklearn.feature_selection import f_classif
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import daskdep
from benchmarks.harness import (
    PeakMonitor,
    Row,
    format_seconds,
    make_overhead_row,
    make_speedup_row,
    measure_best_times,
    start_workers,
    write_store,
)
from tests.time_series import add_dates, make_autoregressive
from tests.unit.methods.independence import problems
from tests.unit.methods.independence.problems import select_indices

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"

# y as a function of x, noise and an effect size a, and the value of a for a power near 0.5.
ALTERNATIVES = {
    "square": (lambda x, noise, a: a * x**2 + noise, 0.1),
    "sine": (lambda x, noise, a: a * np.sin(3 * x) + noise, 0.9),
    "variance": (lambda x, noise, a: noise * np.exp(a * x), 0.1),
    "product": (lambda x, noise, a: a * x * np.roll(x, 1, axis=1) + noise, 0.16),
    "ring": (lambda x, noise, a: noise / (1 + a * np.linalg.norm(x, axis=1, keepdims=True)), 0.15),
}


def compute_p_value(*views, **options):
    return float(daskdep.hsic(*views, **options)["p_value"])


def measure_type_1_error(label, make_views, trial_count):
    generators = map(np.random.default_rng, range(trial_count))
    rate = np.mean([compute_p_value(*make_views(rng)) < 0.05 for rng in generators])
    lower, upper = np.array(stats.binom.interval(0.95, trial_count, 0.05)) / trial_count
    interval = f"binomial: {lower:.1%} to {upper:.1%}"
    return Row(f"{label}, {trial_count:,} trials", f"{rate:.1%}", interval)


def make_independent_views(n_samples, rng):
    return rng.standard_normal((n_samples, 3)), rng.exponential(size=(n_samples, 2))


def make_independent_series(shape, rng):
    return [add_dates(make_autoregressive(rng, shape)) for _ in "xy"]


def case_level_small(directory):
    for n_samples in 20, 200:
        make_views = partial(make_independent_views, n_samples)
        yield measure_type_1_error(f"n = {n_samples}", make_views, 1000)
    yield measure_type_1_error("3 views, n = 600", lambda rng: rng.random((3, 600, 2)), 1000)


def case_level_medium(directory):
    yield measure_type_1_error("n = 5,000", partial(make_independent_views, 5000), 1000)


def case_level_large(directory):
    yield measure_type_1_error("n = 100,000", partial(make_independent_views, 100_000), 200)


def case_level_series(directory):
    trial_counts = {(50, 1): 1000, (200, 1): 1000, (500, 3): 500, (20_000, 1): 400}
    for shape, trial_count in trial_counts.items():
        label = f"AR(0.9), {shape[0]:,} × ({shape[1]} + {shape[1]})"
        yield measure_type_1_error(label, partial(make_independent_series, shape), trial_count)


def case_power(directory):
    for name, (compute_y, effect_size) in ALTERNATIVES.items():
        p_values = {"nystrom": [], "exact": []}
        for seed in range(200):
            x, noise = np.random.default_rng(seed).standard_normal((2, 1000, 3))
            y = compute_y(x, noise, effect_size)
            for approximation, values in p_values.items():
                values.append(compute_p_value(x, y, approximation=approximation))
        nystrom, exact = (np.mean(np.array(values) < 0.05) for values in p_values.values())
        yield Row(f"{name}, Nyström", f"{nystrom:.1%}", f"exact: {exact:.1%}")


def case_accuracy(directory):
    x, noise = np.random.default_rng(0).standard_normal((2, 20_000, 5))
    for name, (compute_y, effect_size) in ALTERNATIVES.items():
        y = compute_y(x, noise, 3 * effect_size)
        result, exact = daskdep.hsic(x, y), daskdep.hsic(x, y, approximation="exact")["statistic"]
        error = float(1 - result["statistic"] / exact)
        reported = float(result["approximation_error"] / exact)
        yield Row(f"{name}, relative error", f"{error:.2%}", f"reported: {reported:.2%}")


def make_quadratic_views(rng, row_count):
    x, noise = rng.standard_normal((2, row_count, 5))
    return {"x": x, "y": x + x**2 / 2 + noise}


def case_exact(directory):
    from causallearn.utils.KCI.KCI import KCI_UInd
    from hyppo.independence import Hsic

    x, y = make_quadratic_views(np.random.default_rng(0), 5000).values()
    Hsic().test(x[:100], y[:100])  # Compiles hyppo's Numba functions.
    (seconds, causal_learn_seconds), _ = measure_best_times(
        partial(daskdep.hsic, x, y), lambda: KCI_UInd().compute_pvalue(x, y), repeats=5
    )
    yield make_speedup_row("5,000 × (5 + 5)", seconds, "causal-learn", causal_learn_seconds)
    (hyppo_seconds,), _ = measure_best_times(lambda: Hsic().test(x, y), repeats=1)
    yield make_speedup_row("5,000 × (5 + 5)", seconds, "hyppo", hyppo_seconds)


def measure_on_cluster(client, function):
    """Return the function's value, and its formatted time and peak memory."""
    with PeakMonitor(client) as peak:
        start = time.perf_counter()
        value = function()
        elapsed = format_seconds(time.perf_counter() - start)
    return value, f"{elapsed}, {peak.megabytes:.0f} MB, {peak.spilled:.0f} bytes spilled"


def run_job(client, directory, method, views, **options):
    """Run a method with its driver on a worker, so that the peak memory includes the driver."""
    output_path = str(directory / f"{time.monotonic_ns()}.zarr")
    job = daskdep.submit(
        method, *views.values(), out=output_path, scheduler=client.scheduler.address, **options
    )
    job.wait()
    return job.result()


def case_exact_large(directory):
    with start_workers() as client:
        for n_samples in 10_000, 100_000:
            views = write_store(directory / str(n_samples), make_quadratic_views, n_samples, 10_000)
            run = partial(run_job, client, directory, "hsic", views, approximation="exact")
            yield Row(f"exact job, {n_samples:,} × (5 + 5)", measure_on_cluster(client, run)[1])


def run_minimal_passes(views, landmarks, rows):
    """Do the unavoidable work on one block: two reads, the kernels and their products."""
    for _ in range(2):
        blocks = [zarr.open_array(path)[rows] for path in views.values()]
    total = 0
    for start in range(0, len(blocks[0]), 1024):
        exponents = [
            points @ block[start : start + 1024].T
            for block, points in zip(blocks, landmarks, strict=True)
        ]
        x, y = (np.exp(exponent, out=exponent) for exponent in exponents)
        total += (x @ y.T).sum() + (x @ x.T).sum() + (y @ y.T).sum()
    return total


def run_baseline(client, views, landmarks, n_samples):
    blocks = [slice(start, start + 250_000) for start in range(0, n_samples, 250_000)]
    run_block = partial(run_minimal_passes, views, landmarks)
    return client.gather(client.map(run_block, blocks, pure=False))


def case_stream(directory):
    with start_workers() as client:
        for n_samples in 1_000_000, 10_000_000:
            path = directory / str(n_samples)
            views = write_store(path, make_quadratic_views, n_samples, 250_000)
            fit = partial(daskdep.hsic, *views.values())
            result, cost = measure_on_cluster(client, fit)
            landmarks = [result[f"{name}/landmarks"].values / 50 for name in views]
            baseline = partial(run_baseline, client, views, landmarks, n_samples)
            transform = partial(daskdep.transform, result, **views)
            times, _ = measure_best_times(fit, baseline, transform, repeats=2)
            counts = " + ".join(str(len(points)) for points in landmarks)
            label = f"{n_samples:,} × (5 + 5), {counts} landmarks"
            yield make_overhead_row(label, times[0], "reads, products and exp", times[1])
            yield Row(f"{n_samples:,}, first run", cost, f"transform: {format_seconds(times[2])}")


def case_dependence(directory):
    x, y = np.random.default_rng(0).standard_normal((2, 500, 300))

    def run_kendall_subset():
        return [stats.kendalltau(first, second) for first in x.T[:3] for second in y.T]

    peers = {
        "pearson": ("scipy", lambda: stats.pearsonr(x[:, :, None], y[:, None]), 1),
        "spearman": ("scipy", lambda: stats.spearmanr(x, y), 1),
        "kendall": ("scipy, from 1% of pairs", run_kendall_subset, 100),
    }
    for measure, (name, run_peer, factor) in peers.items():
        run = partial(daskdep.dependence, x, y, measure=measure)
        times, _ = measure_best_times(run, run_peer, repeats=2)
        yield make_speedup_row(f"{measure}, 500 × (300 + 300)", times[0], name, factor * times[1])
    for measure in "mutual_information", "hsic":
        times, _ = measure_best_times(partial(daskdep.dependence, x, y, measure=measure), repeats=2)
        yield Row(f"{measure}, 500 × (300 + 300)", format_seconds(times[0]))


def case_dependence_sparse(directory):
    import anndata

    path = DATA_DIRECTORY / "pbmc_citeseq" / "pbmc_5k.h5ad"

    def read_and_multiply():
        cells = anndata.read_h5ad(path)
        return cells.X.T @ np.asarray(cells.obsm["protein"], float)

    for measure in "pearson", "spearman":
        run = partial(daskdep.dependence, str(path), f"{path}/obsm/protein", measure=measure)
        times, _ = measure_best_times(run, read_and_multiply, repeats=2)
        label = f"{measure}, pbmc_citeseq, all genes × proteins"
        yield make_overhead_row(label, times[0], "reading and one sparse product", times[1])


def select_by_hsic(x, y, n_features):
    return sorted(select_indices(x, y, n_features=n_features))


def select_by_hsic_lasso(x, y, n_features):
    from pyHSICLasso import HSICLasso

    lasso = HSICLasso()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        lasso.input(x, y)
        lasso.classification(n_features)
    return lasso.get_index()


def select_by_f_test(x, y, n_features):
    return np.argsort(-f_classif(x, y)[0])[:n_features]


def case_madelon(directory):
    madelon = np.load(DATA_DIRECTORY / "madelon/madelon.npz")
    x, y = madelon["X"].astype(float), madelon["y"]
    (seconds,), (selected,) = measure_best_times(partial(select_by_hsic, x, y, 20))
    (lasso_seconds,), (lasso_selected,) = measure_best_times(
        partial(select_by_hsic_lasso, x, y, 20), repeats=2
    )
    hits = [len(problems.MADELON_FEATURES & set(found)) for found in (selected, lasso_selected)]
    yield make_speedup_row(
        f"Madelon, {hits[0]} of 20", seconds, f"pyHSICLasso, {hits[1]} of 20", lasso_seconds
    )


def case_recovery(directory):
    best_pairs = {
        "WL-6": (problems.make_weston_linear, [2, 5]),
        "WL-2": (problems.make_weston_nonlinear, [0, 1]),
    }
    for name, (make_problem, expected) in best_pairs.items():
        samples = (make_problem(np.random.default_rng(seed)) for seed in range(1000, 1030))
        success_count = sum(select_by_hsic(x, y, 2) == expected for x, y in samples)
        yield Row(f"{name}, best pair", f"{success_count} of 30")
    samples = (problems.make_madelon_like(2000, 500, random_state=seed) for seed in range(100, 110))
    hits = [np.sum(np.array(select_by_hsic(x, y, 20)) < 20) for x, y in samples]
    yield Row("ten problems like Madelon", f"{min(hits)} to {max(hits)} of 20")


def count_errors(x, y, train, test, select):
    """Return the test errors of an SVM on the ten features that `select` picks on `train`."""
    selected = x[:, select(x[train], y[train], 10)]
    return np.sum(SVC().fit(selected[train], y[train]).predict(selected[test]) != y[test])


def case_microarrays(directory):
    selectors = select_by_hsic, select_by_f_test, select_by_hsic_lasso
    for name in "colon", "leukemia", "srbct":
        table = pd.read_csv(DATA_DIRECTORY / name / f"{name}.csv.gz")
        x, y = table.iloc[:, 1:].to_numpy(), pd.factorize(table.iloc[:, 0])[0]
        error_counts = np.zeros(len(selectors))
        for train, test in StratifiedKFold(10, shuffle=True, random_state=0).split(x, y):
            scaled = StandardScaler().fit(x[train]).transform(x)
            error_counts += [count_errors(scaled, y, train, test, select) for select in selectors]
        hsic_error, f_test_error, lasso_error = error_counts / len(y)
        yield Row(
            f"{name}, error; {len(select_indices(x, y))} genes are significant",
            f"{hsic_error:.1%}",
            f"t or F filter: {f_test_error:.1%}; HSIC Lasso: {lasso_error:.1%}",
        )


def case_skewed_markers(directory):
    """The class shifts 60 of 1,000 correlated lognormal features. Errors are on 1,000 new rows."""
    selectors = select_by_hsic, select_by_f_test
    for n_samples in 40, 150:
        train, test, error_counts = slice(n_samples), slice(n_samples, None), []
        for rng in map(np.random.default_rng, range(100, 130)):
            y = rng.random(n_samples + 1000) < 0.3
            factors = rng.standard_normal((len(y), 20))
            x = 0.8 * rng.standard_normal((len(y), 1000)) + 0.6 * np.tile(factors, 50)
            x[:, :60] += np.outer(y, rng.laplace(size=60) / 2)
            x = StandardScaler().fit(np.exp(0.7 * x[train])).transform(np.exp(0.7 * x))
            error_counts.append([count_errors(x, y, train, test, select) for select in selectors])
        hsic_error, t_test_error = np.mean(error_counts, axis=0) / 1000
        yield Row(f"{n_samples} rows, error", f"{hsic_error:.1%}", f"t filter: {t_test_error:.1%}")


def make_weak_interaction(rng, row_count):
    x = rng.standard_normal((row_count, 200), np.float32)
    y = 0.025 * x[:, 17] * x[:, 140] + rng.standard_normal(row_count) > 0
    return {"x": x, "y": y.astype(int)}


def make_markers(rng, row_count):
    x, y = rng.standard_normal((row_count, 50_000)), np.arange(row_count) % 2
    x[:, ::5000] += y[:, None]
    return {"x": x, "y": y}


def measure_selection_job(directory, label, views, relevant):
    with start_workers() as client:
        run = partial(run_job, client, directory, "select_features", views)
        result, cost = measure_on_cluster(client, partial(run, n_features=len(relevant)))
    hit_count = result["x/selected"].values[relevant].sum()
    return Row(label, cost, f"found {hit_count} of {len(relevant)}")


def case_selection_long(directory):
    for n_samples in 10_000, 100_000, 1_000_000:
        views = write_store(directory / str(n_samples), make_weak_interaction, n_samples, 10_000)
        label = f"weak interaction, {n_samples:,} × 200"
        yield measure_selection_job(directory, label, views, [17, 140])


def case_selection_wide(directory):
    for n_samples in 200, 2000:
        views = write_store(directory / str(n_samples), make_markers, n_samples, 50)
        label = f"markers, {n_samples:,} × 50,000"
        yield measure_selection_job(directory, label, views, range(0, 50_000, 5000))
