"""Calibration, mixing and speed of Bayesian and local CCA.

The studies over many simulated data sets take minutes. `SETS=start:stop` selects a range of seeds.
"""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

import daskdep
from benchmarks.harness import (
    Row,
    format_seconds,
    make_overhead_row,
    make_speedup_row,
    measure_best_times,
    start_workers,
    write_store,
)
from daskdep.methods.bayesian._models import build_model
from daskdep.methods.bayesian._posterior import compute_diagnostics
from daskdep.methods.bayesian._statistics import compute_statistics
from tests.unit.methods.bayesian.reference_samplers import sample_full_noise
from tests.unit.methods.bayesian.synthetic import (
    CORRELATIONS,
    CanonicalModel,
    DependencyMixture,
    FactorModel,
    score_held_out,
)

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
TIMED_SWEEPS = 500


def get_seeds(default_count):
    start, stop = os.environ.get("SETS", f"0:{default_count}").split(":")
    return range(int(start), int(stop))


def fit_simulated_datasets(n_samples, dataset_count, correlations=CORRELATIONS):
    for seed in get_seeds(dataset_count):
        model = CanonicalModel(np.random.default_rng([n_samples, seed]), correlations=correlations)
        yield daskdep.bayesian_cca(*model.draw_views(n_samples), scores=False)


def measure_calibration(n_samples, dataset_count):
    fits = [
        fit.dataset.isel(component=slice(3))
        for fit in fit_simulated_datasets(n_samples, dataset_count)
    ]
    is_covered = [
        (fit.correlation_lower < CORRELATIONS) & (fit.correlation_upper > CORRELATIONS)
        for fit in fits
    ]
    case = f"{len(fits)} data sets of {n_samples:,} samples"
    yield Row(f"{case}: 90% intervals that cover", f"{np.sum(is_covered, axis=0)}")
    yield Row(f"{case}: n_shared is 3", f"{sum(int(fit.n_shared == 3) for fit in fits)}")
    r_hat, ess = max(fit.r_hat.max() for fit in fits), min(fit.ess.min() for fit in fits)
    yield Row(f"{case}: maximum R-hat, minimum ESS", f"{r_hat:.4f}, {ess:.0f}")
    yield Row(f"{case}: converged", f"{sum(int(fit.converged) for fit in fits)}")


def case_calibration(directory):
    yield from measure_calibration(2000, 200)


def case_million(directory):
    yield from measure_calibration(1_000_000, 10)


def case_independent(directory):
    for n_samples in 2000, 1_000_000:
        counts = [int(fit["n_shared"]) for fit in fit_simulated_datasets(n_samples, 5, ())]
        case = f"{len(counts)} independent data sets of {n_samples:,} samples"
        yield Row(f"{case}: n_shared is 0", f"{counts.count(0)}")


def case_few_rows(directory):
    for name, make_model in ("factor model", FactorModel), ("ill-conditioned", CanonicalModel):
        scores = []
        for seed in get_seeds(10):
            model = make_model(np.random.default_rng(seed))
            train, test = model.draw_views(30), model.draw_views(2000)
            fits = daskdep.bayesian_cca(*train, max_iter=650), daskdep.probabilistic_cca(*train)
            scores.append([score_held_out(fit, *test) for fit in fits])
        metrics = zip(("correlation", "log density"), np.mean(scores, axis=0).T, strict=True)
        for metric, (bayesian, classical) in metrics:
            case = f"30 samples, {name}: held-out {metric}"
            yield Row(case, f"{bayesian:.3f}", f"classical: {classical:.3f}")


def make_sampler(x, y):
    statistics = compute_statistics(daskdep.bayesian_cca.bind(x, y).open())
    return build_model(statistics, 10, "full", None).sampler


def run_sweeps(sampler):
    rng = np.random.default_rng(0)
    state = sampler.draw_initial_state(rng)
    for _ in range(TIMED_SWEEPS):
        state = sampler.run_sweep(state, rng)


def case_sweep(directory):
    model = CanonicalModel(np.random.default_rng(0))

    def make_block(rng, row_count):
        return dict(zip("xy", np.float32(model.draw_views(row_count, rng)), strict=True))

    store = write_store(directory / "tall.zarr", make_block, 10_000_000, 200_000)
    small, large = make_sampler(*model.draw_views(1000)), make_sampler(store["x"], store["y"])
    seconds, _ = measure_best_times(lambda: run_sweeps(small), lambda: run_sweeps(large))
    small_seconds, large_seconds = np.divide(seconds, TIMED_SWEEPS)
    yield make_overhead_row(
        "one sweep at 10,000,000 samples", large_seconds, "at 1,000 samples", small_seconds
    )


def case_efficiency(directory):
    """The reference sampler starts at the maximum-likelihood solution and has no warmup."""
    x, y = CanonicalModel(np.random.default_rng(0)).draw_views(1_000_000)
    (seconds,), (fit,) = measure_best_times(
        lambda: daskdep.bayesian_cca(x, y, scores=False), repeats=2
    )
    rate = float(fit["ess"][:3].min()) / seconds
    maximum_likelihood = daskdep.probabilistic_cca(x, y, scores=False)
    initial_state = [
        [maximum_likelihood[f"{view}/{name}"].values for view in "xy"]
        for name in ("factor_loadings", "noise_covariance")
    ]
    prior = make_sampler(x, y).prior._replace(noise_scales=(np.zeros(10),) * 2)
    start = time.perf_counter()
    draws = sample_full_noise([x, y], 10, prior, 150, np.random.default_rng(0), initial_state)
    reference_ess = compute_diagnostics(draws[None, :, :3]).ess.min()
    reference_rate = reference_ess / (time.perf_counter() - start)
    yield Row(
        "minimum ESS per second, 1,000,000 samples",
        f"{rate:.0f}",
        f"per-sample Gibbs: {reference_rate:.2g}",
        f"{rate / reference_rate:,.0f}×",
    )


def case_gfa(directory):
    from cca_zoo.probabilistic import GFA

    x, y = FactorModel(np.random.default_rng(0), n_shared=3).draw_views(200_000)
    (seconds,), _ = measure_best_times(lambda: daskdep.bayesian_cca(x, y))
    peer = GFA(n_components=10, n_posterior_samples=1, random_state=0)
    (peer_seconds,), _ = measure_best_times(lambda: peer.fit([x, y]), repeats=1)
    yield make_speedup_row("200,000 × (10 + 10), defaults", seconds, "cca-zoo GFA", peer_seconds)


def case_workers(directory):
    x, y = CanonicalModel(np.random.default_rng(0)).draw_views(2000)
    seconds = {}
    for worker_count in 1, 2:
        with start_workers(worker_count):
            daskdep.bayesian_cca(x, y)
            (seconds[worker_count],), _ = measure_best_times(
                lambda: daskdep.bayesian_cca(x, y, n_draws=14_000), repeats=1
            )
    yield make_speedup_row(
        "4 chains of 14,000 draws, two workers", seconds[2], "one worker", seconds[1]
    )


def case_breast(directory):
    x, y, test_x, test_y = (
        pd.read_csv(DATA_DIRECTORY / "breast_tcga" / f"{split}_{view}.csv.gz", index_col=0)
        for split in ("train", "test")
        for view in ("mrna", "mirna")
    )
    (seconds,), (fit,) = measure_best_times(lambda: daskdep.bayesian_cca(x, y), repeats=1)
    errors = (test_y - daskdep.predict(fit, x=test_x)["y/predicted"].values) / y.std()
    result = f"{(errors**2).to_numpy().mean():.3f} in {format_seconds(seconds)}"
    yield Row("mirna from mrna, test MSE", result, "CCAGFA: 0.99")
    yield Row("maximum R-hat, minimum ESS", f"{fit['r_hat'].max():.3f}, {fit['ess'].min():.0f}")


def case_local(directory):
    for n_samples, dataset_count in (2000, 10), (20_000, 1), (200_000, 1):
        yield measure_cluster_recovery(n_samples, dataset_count)


def case_local_wide(directory):
    yield measure_cluster_recovery(2000, 4, feature_count=10, correlations=(0.9,))


def measure_cluster_recovery(n_samples, dataset_count, **mixture_parameters):
    results = []
    for seed in range(dataset_count):
        model = DependencyMixture(np.random.default_rng(seed), **mixture_parameters)
        x, y, labels, optimal_labels = model.draw_labeled_views(n_samples)
        start = time.perf_counter()
        fit = daskdep.local_cca(x, y)
        seconds = time.perf_counter() - start
        score = adjusted_rand_score(labels, fit["labels"])
        optimal_score = adjusted_rand_score(labels, optimal_labels)
        results.append((fit["n_clusters"] == 3, seconds, score, optimal_score))
    is_recovered, seconds, scores, optimal_scores = np.transpose(results)
    return Row(
        f"{n_samples:,} samples, 3 clusters in {is_recovered.sum():.0f} of {dataset_count} data "
        "sets: adjusted Rand index",
        f"{scores.mean():.3f} in {format_seconds(seconds.mean())}",
        f"true model: {optimal_scores.mean():.3f}",
        f"at most {(optimal_scores - scores).max():.3f} lower",
    )
