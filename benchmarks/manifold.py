"""Kernelized sorting, unfolding and kernel feature extraction."""

import time
import uuid
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.optimize import quadratic_assignment
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

import daskdep
from benchmarks.harness import (
    PeakMonitor,
    Row,
    format_seconds,
    make_speedup_row,
    measure_best_times,
    start_workers,
    write_store,
)
from benchmarks.sorting_problems import (
    DATA_DIRECTORY,
    evaluate_problem,
    iter_real_problems,
    simulate_problem,
)
from tests.helpers import write_zarr
from tests.unit.methods.manifold.reference import (
    center_gram,
    compute_distance_agreement,
    compute_gaussian_gram,
    compute_nearest_neighbor_error,
    compute_violation,
    make_rotated_copy,
    make_swiss_roll_and_sheet,
    solve_unfolding_with_cvxpy,
)


def time_call(function, *arguments, **parameters):
    start = time.perf_counter()
    value = function(*arguments, **parameters)
    return value, time.perf_counter() - start


def run_job(client, scratch, method_name, *stores, **parameters):
    """Return a job's result, and its time and peak worker memory as text. A worker drives it."""
    out, address = f"{scratch}/{uuid.uuid4().hex}.zarr", client.scheduler.address
    with PeakMonitor(client) as peak:
        start = time.perf_counter()
        job = daskdep.submit(method_name, *stores, out=out, scheduler=address, **parameters)
        job.wait()
        elapsed = time.perf_counter() - start
    return job.result().compute(), f"{format_seconds(elapsed)}, peak {peak.megabytes:.0f} MB"


def load_digits(n_samples):
    """Return the USPS digits, extended by copies that are shifted by one pixel."""
    usps = np.load(DATA_DIRECTORY / "usps" / "usps.npz")
    images = np.concatenate([usps["X_train"], usps["X_test"]]) / 1000
    shifted = [images, np.roll(images, 1, axis=2), np.roll(images, 1, axis=1)]
    return np.concatenate(shifted)[:n_samples].reshape(n_samples, -1)


def count_correct_matches(match, order):
    return int((order[match] == np.arange(len(order))).sum())


def case_sorting(scratch):
    images = np.load(DATA_DIRECTORY / "ks_images" / "images.npz")["images"].astype(float)
    left, right = (half.reshape(320, -1) for half in np.split(images, 2, axis=2))
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(320)
        result, elapsed = time_call(daskdep.kernel_sort, left, right[order], scale=False)
        grams = (center_gram(compute_gaussian_gram(half)) for half in (left, right[order]))
        baseline = quadratic_assignment(*grams, options={"maximize": True}).col_ind
        yield Row(
            f"image halves, shuffle {seed}",
            f"{count_correct_matches(result['match'], order)} of 320 in {format_seconds(elapsed)}",
            f"FAQ: {count_correct_matches(baseline, order)}",
        )
    mfeat, rng = np.load(DATA_DIRECTORY / "mfeat" / "mfeat.npz"), np.random.default_rng(0)
    rows, order = rng.permutation(2000)[:300], rng.permutation(300)
    result = daskdep.kernel_sort(mfeat["pix"][rows], mfeat["kar"][rows[order]], scale=False)
    yield Row("mfeat pix against kar", f"{count_correct_matches(result['match'], order)} of 300")


def pool_evaluations(evaluations):
    """Concatenate each field, and append row weights that give every problem equal weight."""
    sizes = [len(evaluation.is_correct) for evaluation in evaluations]
    weights = np.repeat(100 / np.array(sizes), sizes)
    return *map(np.concatenate, zip(*evaluations, strict=True)), weights


def iter_calibration_rows(name, evaluations):
    is_correct, confidence, _, weights = pool_evaluations(evaluations)
    for low, high in pairwise([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1]):
        in_bin = (low < confidence) & (confidence <= high)
        mean, accuracy = (
            np.average(values[in_bin], weights=weights[in_bin])
            for values in (confidence, is_correct)
        )
        yield Row(f"{name}, {low} to {high}", f"confidence {mean:.2f}", f"{accuracy:.0%} correct")
    error = np.mean([abs(run.is_correct.mean() - run.confidence.mean()) for run in evaluations])
    auc = roc_auc_score(is_correct, confidence, sample_weight=weights)
    yield Row(name, f"mean absolute error of a set's mean {error:.2f}", f"ROC AUC {auc:.3f}")


def case_confidence(scratch):
    """Refit the logistic coefficients, and validate the current ones on held-out real problems."""
    evaluations = [evaluate_problem(simulate_problem(seed)) for seed in range(400)]
    is_correct, _, predictors, weights = pool_evaluations(evaluations)
    model = LogisticRegression(fit_intercept=False).fit(predictors, is_correct, weights)
    yield Row("coefficients", str(model.coef_[0].round(2)))
    yield from iter_calibration_rows("simulated", evaluations)
    yield from iter_calibration_rows("real", list(map(evaluate_problem, iter_real_problems())))


def sort_rotated_copy(client, scratch, x, rng, chunk_rows):
    """Match x with a noisy, rotated and shuffled copy in a job, and describe the outcome."""
    order = rng.permutation(len(x))
    stores = [
        write_zarr(scratch / f"{name}{len(x)}", values, (chunk_rows, x.shape[1]))
        for name, values in {"x": x, "y": make_rotated_copy(x, 0.3, rng)[order]}.items()
    ]
    result, cost = run_job(client, scratch, "kernel_sort", *stores, scale=False)
    return f"{count_correct_matches(result['match'], order) / len(x):.2%} matched, {cost}"


def case_sorting_large(scratch):
    with start_workers() as client:
        for n_samples in (2000, 20_000):
            x, rng = load_digits(n_samples), np.random.default_rng(0)
            outcome = sort_rotated_copy(client, scratch, x, rng, 2500)
            yield Row(f"{n_samples:,} digits, rotated", outcome)


def case_sorting_larger(scratch):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(200_000, 30)) / np.arange(1, 31) ** 0.4
    with start_workers() as client:
        yield Row("200,000 × 30, rotated", sort_rotated_copy(client, scratch, x, rng, 20_000))


def case_features(scratch):
    x, n_components = load_digits(20_000), 10
    extract = partial(daskdep.extract_features, x, n_components=n_components, scale=False)
    gamma = 0.5 / float(extract()["x/bandwidth"]) ** 2

    def fit_kernel_pca(solver):
        # The copy avoids a crash of OpenBLAS's threaded product of a large array with itself.
        gram = rbf_kernel(x, x.copy(), gamma)
        options = {"eigen_solver": solver, "copy_X": False, "random_state": 0}
        return KernelPCA(n_components, kernel="precomputed", **options).fit_transform(gram)

    exact, arpack_seconds = time_call(fit_kernel_pca, "arpack")
    randomized_seconds = time_call(fit_kernel_pca, "randomized")[1]
    nystroem = Nystroem(n_components=1450, gamma=gamma, random_state=0)
    pipeline = make_pipeline(nystroem, PCA(n_components))
    (seconds, nystroem_seconds), (result, approximation) = measure_best_times(
        extract, partial(pipeline.fit_transform, x), repeats=2
    )

    def format_error(embedding):
        signs = np.sign((embedding * exact).sum(axis=0))
        return f"error {np.linalg.norm(embedding * signs - exact) / np.linalg.norm(exact):.1e}"

    case = f"20,000 digits, 10 components, {format_error(result['embedding'].to_numpy())}"
    baselines = {
        "KernelPCA, ARPACK": arpack_seconds,
        "KernelPCA, randomized": randomized_seconds,
        f"Nystroem and PCA, {format_error(approximation)}": nystroem_seconds,
    }
    for name, baseline_seconds in baselines.items():
        yield make_speedup_row(case, seconds, name, baseline_seconds)


def case_features_large(scratch):
    def make_block(rng, row_count):
        return {"x": rng.standard_normal((row_count, 20))}

    with start_workers() as client:
        for n_samples in (40_000, 400_000):
            store = write_store(scratch / f"{n_samples}.zarr", make_block, n_samples, 20_000)["x"]
            yield Row(f"{n_samples:,} × 20", run_job(client, scratch, "extract_features", store)[1])


def case_unfolding_exact(scratch):
    x = np.load(DATA_DIRECTORY / "teapots" / "teapots100.npz")["images"].reshape(100, -1)
    x /= np.median(pdist(x))  # SCS's tolerances are absolute.
    unfold = partial(daskdep.unfold, x, n_neighbors=4, scale=False)
    (seconds,), (result,) = measure_best_times(unfold)
    edges = result["edges"].to_numpy()
    gram, scs_seconds = time_call(solve_unfolding_with_cvxpy, x, edges, np.eye(100), solver="SCS")
    yield make_speedup_row("teapots, 4 neighbors", seconds, "cvxpy with SCS", scs_seconds)
    yield Row("objective", f"{result['objective']:.2f}", f"{np.trace(gram):.2f}")
    yield Row("violation", f"{result['violation']:.1e}", f"{compute_violation(x, edges, gram):.1e}")


def case_unfolding_coloured(scratch):
    datasets = [
        ("usps", "usps/usps.npz", "X_train", "y_train"),
        ("news20, 100 words", "news20/w100.npz", "X", "group"),
        ("news20, 1,000 words", "news20/w1000.npz", "X_train", "y_train"),
    ]
    for name, path, *keys in datasets:
        x, y = (np.load(DATA_DIRECTORY / path)[key] for key in keys)
        rows = np.random.default_rng(0).permutation(len(x))[:2000]
        x, y = x[rows].reshape(2000, -1), y[rows]
        unfold = partial(daskdep.unfold, x, scale=False)
        result, elapsed = time_call(unfold, y)
        baselines = {
            "compactness=0": unfold(y, compactness=0)["embedding"],
            "unsupervised": unfold()["embedding"],
            "PCA": PCA(2, random_state=0).fit_transform(x),
        }
        error = compute_nearest_neighbor_error(result["embedding"], y)
        yield Row(
            f"{name}: nearest-neighbor error",
            f"{error:.1%}, violation {result['violation']:.3f}, {format_seconds(elapsed)}",
            "; ".join(
                f"{baseline} {compute_nearest_neighbor_error(points, y):.1%}"
                for baseline, points in baselines.items()
            ),
        )


def case_unfolding_large(scratch):
    with start_workers() as client:
        for n_samples in (20_000, 200_000):
            x, sheet = make_swiss_roll_and_sheet(n_samples)
            store = write_zarr(scratch / f"{n_samples}.zarr", x, (50_000, 3))
            result, cost = run_job(client, scratch, "unfold", store, scale=False)
            agreement = compute_distance_agreement(sheet[:2000], result["embedding"][:2000])
            quality = f"distances correlate {agreement:.4f}, violation {result['violation']:.3f}"
            yield Row(f"Swiss roll of {n_samples:,}", f"{quality}, {cost}")
