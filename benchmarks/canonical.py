"""The CCA family: compared with other libraries, at ten times the size, and beyond worker memory.

Accuracy is the mean correlation of the scores on test rows.
"""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xarray as xr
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
from tests.statistical import canonical_rates as rates
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    compute_abs_cosine,
    compute_mfeat_accuracies,
    make_factor_views,
    make_quadratic_views,
)


def split_train_test(views):
    half = len(views[0]) // 2
    return [view[:half].copy() for view in views], [view[half:] for view in views]


def compute_test_scores(result, views):
    scores = daskdep.transform(result, **dict(zip(result.attrs["inputs"], views, strict=True)))
    return [group["scores"].values for group in scores.children.values()]


def make_comparison_row(case, peer_name, times, scores, peer_scores):
    case, *cells, ratio = make_speedup_row(case, times[0], peer_name, times[1])
    correlations = (compute_abs_correlation(*views[:2]).mean() for views in (scores, peer_scores))
    return Row(case, *map("{}, r = {:.4f}".format, cells, correlations), ratio)


def make_scaling_row(case, small_seconds, large_seconds):
    baseline = f"a tenth of the size: {format_seconds(small_seconds)}"
    ratio = f"{large_seconds / small_seconds:.1f}× the time"
    return Row(case, format_seconds(large_seconds), baseline, ratio)


def measure_once(function):
    return measure_best_times(function, repeats=1)[0][0]


def make_wide_views(feature_count):
    rng = np.random.default_rng(0)
    return split_train_test(
        make_factor_views(rng, 600, (feature_count,) * 2, (0.1, 0.07, 0.05))[:2]
    )


def case_ridge(directory):
    from cca_zoo.linear import RidgeCCA

    train, test = make_wide_views(20_000)
    (*times, peer_seconds), (*results, peer) = measure_best_times(
        lambda: daskdep.cca(*train, n_components=3),
        lambda: daskdep.cca(*train, n_components=3, ridge=99, scale=False),
        lambda: RidgeCCA(3, shrinkage=0.99).fit(train),
    )
    for name, seconds, result in zip(("ridge tuned", "same ridge"), times, results, strict=True):
        case = f"cca, 300 × (20,000 + 20,000), {name}"
        scores = compute_test_scores(result, test), peer.transform(test)
        yield make_comparison_row(case, "cca-zoo", (seconds, peer_seconds), *scores)
    large = make_wide_views(200_000)[0]
    seconds = measure_once(lambda: daskdep.cca(*large, n_components=3))
    yield make_scaling_row("cca, 300 × (200,000 + 200,000)", times[0], seconds)


def make_nonlinear_views(n_samples):
    return split_train_test(make_quadratic_views(np.random.default_rng(0), 2 * n_samples)[:2])


def case_kernel(directory):
    from cca_zoo.linear import RidgeCCA
    from sklearn.kernel_approximation import Nystroem

    def fit_peer():
        maps = [Nystroem(gamma=1 / 38, n_components=256, random_state=0) for _ in train]
        features = list(map(Nystroem.fit_transform, maps, train))
        return maps, RidgeCCA(1, shrinkage=1e-7).fit(features)

    def fit_daskdep(views):
        return daskdep.kernel_cca(*views, n_components=1, n_landmarks=256)

    train, test = make_nonlinear_views(100_000)
    times, (result, (maps, peer)) = measure_best_times(
        lambda: fit_daskdep(train), fit_peer, repeats=2
    )
    scores = (
        compute_test_scores(result, test),
        peer.transform([*map(Nystroem.transform, maps, test)]),
    )
    case = "kernel_cca, 100,000 × (10 + 10), 256 landmarks"
    yield make_comparison_row(case, "Nystroem and cca-zoo", times, *scores)
    large = make_nonlinear_views(1_000_000)[0]
    seconds = measure_once(lambda: fit_daskdep(large))
    yield make_scaling_row("kernel_cca, 1,000,000 × (10 + 10)", times[0], seconds)


def make_sparse_views(n_samples):
    rng, row_count = np.random.default_rng(0), 2 * n_samples
    shared, views = rng.standard_normal((row_count, 3)), rng.standard_normal((2, row_count, 1000))
    views[..., :60] += (shared * [0.8, 0.6, 0.4]).repeat(20, axis=1)
    return split_train_test(views)


def case_sparse(directory):
    from cca_zoo.sparse import PMDCCA

    train, test = make_sparse_views(2000)
    bound = np.sqrt(20)
    (*times, peer_seconds), (*results, peer) = measure_best_times(
        lambda: daskdep.sparse_cca(*train, n_components=3),
        lambda: daskdep.sparse_cca(*train, n_components=3, l1_bound=bound, n_subsamples=0),
        lambda: PMDCCA(3, l1_bound=bound / np.sqrt(1000), random_state=0).fit(train),
    )
    for name, seconds, result in zip(
        ("tuned", "same L1 bound, tested"), times, results, strict=True
    ):
        case = f"sparse_cca, 2,000 × (1,000 + 1,000), {name}"
        scores = compute_test_scores(result, test), peer.transform(test)
        yield make_comparison_row(case, "cca-zoo", (seconds, peer_seconds), *scores)
    large = make_sparse_views(20_000)[0]
    seconds = measure_once(lambda: daskdep.sparse_cca(*large, n_components=3))
    yield make_scaling_row("sparse_cca, 20,000 × (1,000 + 1,000)", times[0], seconds)


def case_gcca(directory):
    from cca_zoo.linear import MCCA

    views = make_factor_views(np.random.default_rng(0), 200_000, (50,) * 4, (0.3, 0.2, 0.1))[:4]
    train, test = split_train_test(views)
    times, (result, peer) = measure_best_times(
        lambda: daskdep.gcca(train, n_components=3), lambda: MCCA(3).fit(train)
    )
    scores = compute_test_scores(result, test), peer.transform(test)
    yield make_comparison_row("gcca, 100,000 × 4 views of 50", "cca-zoo", times, *scores)


def case_fields(directory):
    from xeofs.cross import CCA

    warnings.filterwarnings("ignore", module="xeofs")

    def make_field(values):
        months = xr.date_range("1950", periods=len(values), freq="MS")
        coords = {"time": months, "lat": np.arange(-89, 90, 2), "lon": np.arange(0, 360, 2)}
        values = values.reshape(-1, 90, 180)
        values[:, 20:50, :60] = np.nan
        return xr.DataArray(values, coords)

    def fit_peer():
        model = CCA(n_modes=3, standardize=True, use_coslat=True, n_pca_modes=20, random_state=0)
        return model.fit(*train, dim="time")

    *views, _ = make_factor_views(
        np.random.default_rng(0), 1200, (16_200,) * 2, (0.2, 0.15, 0.1), 5
    )
    train, test = (list(map(make_field, half)) for half in split_train_test(views))
    times, (result, peer) = measure_best_times(
        lambda: daskdep.cca(*train, n_components=3, n_pcs=20, feature_weights="coslat"),
        fit_peer,
        repeats=2,
    )
    peer_scores = [scores.transpose("time", "mode").values for scores in peer.transform(*test)]
    case = "cca, 600 months of two 90 × 180 fields"
    yield make_comparison_row(case, "xeofs", times, compute_test_scores(result, test), peer_scores)


def case_fusion(directory):
    fused, principal = compute_mfeat_accuracies(Path(__file__).resolve().parents[2] / "shared/data")
    yield Row("fuse, mfeat, LDA on 10 dimensions", f"{fused:.3f}", f"PCA: {principal:.3f}")


def case_deca(directory):
    times = []
    for n_samples in 1000, 100_000, 1_000_000:  # The first run includes compilation.
        x, y, *directions = make_quadratic_views(np.random.default_rng(0), n_samples)
        start = time.perf_counter()
        result = daskdep.deca(x, y, n_components=1)
        times.append(time.perf_counter() - start)
    cosine = min(map(compute_abs_cosine, (result["x/weights"], result["y/weights"]), directions))
    yield make_scaling_row(
        f"deca, 1,000,000 × (10 + 10), quadratic, |cos| = {cosine:.5f}", *times[1:]
    )
    x, y, _ = make_factor_views(np.random.default_rng(0), 1_000_000, (10, 10), (0.5,))
    scores = (method(x, y, n_components=1)["x/scores"] for method in (daskdep.deca, daskdep.cca))
    correlation = compute_abs_correlation(*scores)[0]
    yield Row("deca, 1,000,000 Gaussian rows", f"correlation with cca's scores {correlation:.5f}")


def case_red_fields(directory):
    for n_samples, feature_count, n_pcs in rates.AR1_CASES:
        rate = rates.estimate_ar1_rejection_rate(n_samples, feature_count, n_pcs)
        shape = f"{n_samples} × ({feature_count} + {feature_count})"
        yield Row(f"independent AR(0.9), {shape}, n_pcs={n_pcs}", f"{rate:.1%} rejected at 5%")


def case_step_down(directory):
    for case in rates.ONE_FACTOR_CASES:
        first, second = rates.estimate_one_factor_rejection_rates(*case)
        n_samples, feature_count, strength, n_private = case
        shape = f"{n_samples} × ({feature_count} + {feature_count})"
        name = f"shared factor of strength {strength}, {n_private} private factors, {shape}"
        yield Row(name, f"first {first:.1%}, second {second:.1%}")


def case_calibration(directory):
    rejection_rate = rates.estimate_auto_ridge_rejection_rate()
    yield Row("noise, 40 × (30 + 30), automatic ridge", f"{rejection_rate:.1%} rejected")
    coverage = rates.estimate_interval_coverage()
    yield Row("95% interval of a correlation of 0.6", f"{coverage:.1%} coverage")


def write_factor_stores(directory, shape, chunks, strengths):
    """Write two float32 stores of factors plus unit noise; return their paths and the factors."""
    n_samples, feature_count = shape
    shared = np.random.default_rng(0).standard_normal((n_samples, len(strengths)), np.float32)

    def write_view(view):
        rng, path = np.random.default_rng([view, 1]), str(directory / f"{view}.zarr")
        loadings = rng.standard_normal((len(strengths), feature_count), np.float32)
        loadings *= np.float32(strengths)[:, None]
        array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32")
        for top in range(0, n_samples, chunks[0]):
            for left in range(0, feature_count, chunks[1]):
                rows, columns = slice(top, top + chunks[0]), slice(left, left + chunks[1])
                noise = (rng.random(chunks, np.float32) - 0.5) * np.float32(12**0.5)
                array[rows, columns] = noise + shared[rows] @ loadings[:, columns]
        return path

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(write_view, range(2))), shared


def measure_on_small_workers(case, paths, shared):
    with start_workers(2, "2GB") as client, PeakMonitor(client) as peak:
        start = time.perf_counter()
        result = daskdep.cca(*paths, n_components=shared.shape[1])
        min_correlation = compute_abs_correlation(result["x/scores"].values, shared).min()
        seconds = time.perf_counter() - start
    memory = f"peak {peak.megabytes:.0f} MB, {peak.spilled / 1e6:.0f} MB spilled"
    accuracy = f"each factor's |r| with its score ≥ {min_correlation:.3f}"
    return Row(case, f"{format_seconds(seconds)}, {memory}", accuracy)


def case_million_features(directory):
    stores = write_factor_stores(directory, (500, 10**6), (500, 10_000), (0.04, 0.025, 0.015))
    yield measure_on_small_workers("cca, 500 × (1,000,000 + 1,000,000) from Zarr", *stores)


def case_large_both_ways(directory):
    stores = write_factor_stores(directory, (50_000, 20_000), (500, 20_000), (0.1, 0.07, 0.05))
    yield measure_on_small_workers("cca, 50,000 × (20,000 + 20,000) from Zarr", *stores)
