"""The clustering methods: recovery of known clusters, relative speed, and scaling."""

import time
import uuid
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import KernelPCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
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
from daskdep.methods.clustering._mixture_estimation import EmState, take_em_step
from daskdep.methods.clustering._preparation import prepare_views
from daskdep.stats.contingency_tests import compute_log_bayes_factor
from daskdep_workers.kernels.clustering.view_mixture import MixtureStatistics
from tests.unit.methods.clustering.datasets import (
    draw_constraints,
    make_correlated_gaussian,
    make_multimodal_clusters,
    make_paired_blobs,
    make_weak_shared_clusters,
)
from tests.unit.methods.clustering.reference import (
    compute_centered_gaussian_kernel,
    compute_information,
    compute_objective,
)

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def time_call(function, *arguments, **parameters):
    """Return the value of one call, and its duration in seconds."""
    start = time.perf_counter()
    value = function(*arguments, **parameters)
    return value, time.perf_counter() - start


def case_figures(scratch):
    selected_counts, bic_counts = [], []
    for seed in range(10):
        x, y = make_correlated_gaussian(np.random.default_rng(seed))
        selected_counts.append(int(daskdep.dependency_clustering(x, y, seed=seed)["n_clusters"]))
        joint = np.column_stack([x, y])
        bics = [GaussianMixture(k, random_state=0).fit(joint).bic(joint) for k in range(1, 7)]
        bic_counts.append(int(np.argmin(bics)) + 1)
    baseline = f"GaussianMixture by BIC: {bic_counts}"
    yield Row("figure 5.3, n_clusters for 10 seeds", str(selected_counts), baseline)
    for options in {"n_clusters": 3}, {}:
        success_count = 0
        for seed in range(20):
            x, y, truth = make_multimodal_clusters(np.random.default_rng(seed))
            result = daskdep.dependency_clustering(x, y, n_subclusters=12, seed=seed, **options)
            success_count += adjusted_rand_score(truth, result["labels"]) > 0.95
        yield Row(f"figure 5.5, {options or 'n_clusters=None'}", f"{success_count} of 20 seeds")


def case_hidden(scratch):
    scores = []
    for seed in range(10):
        x, y, truth = make_weak_shared_clusters(np.random.default_rng(seed))
        partitions = daskdep.associative_clustering(x, y, n_bootstrap=0, seed=seed)
        labelings = (
            daskdep.dependency_clustering(x, y, seed=seed)["labels"],
            partitions["x/labels"],
            partitions["y/labels"],
            KMeans(3, n_init=3, random_state=seed).fit_predict(np.hstack([x, y])),
        )
        scores.append([adjusted_rand_score(truth, labels) for labels in labelings])
    minima, baseline = np.min(scores, axis=0), f"k-means maximum: {np.max(scores, axis=0)[3]:.3f}"
    yield Row("dependency_clustering, minimum ARI of 10", f"{minima[0]:.3f}", baseline)
    yield Row("associative_clustering, minimum ARI of 10", f"{minima[1:3].min():.3f}", baseline)


def case_mfeat(scratch):
    digits = np.load(DATA_DIRECTORY / "mfeat" / "mfeat.npz")
    x, y = ((v - v[::2].mean(0)) / v[::2].std(0) for v in (digits["fou"], digits["kar"]))
    result = daskdep.associative_clustering(x[::2], y[::2], n_clusters=10, n_bootstrap=0)
    heldout = daskdep.transform(result, x=x[1::2], y=y[1::2])
    kmeans = [KMeans(10, n_init=10, random_state=0).fit(v[::2]).predict(v[1::2]) for v in (x, y)]
    value, baseline = (
        compute_log_bayes_factor(contingency_matrix(*labels), 1)[0]
        for labels in ((heldout["x/labels"], heldout["y/labels"]), kmeans)
    )
    case = "mfeat fou and kar, held-out log Bayes factor"
    yield Row(case, f"{value:.0f}", f"k-means: {baseline:.0f}")


def case_news20(scratch):
    from sib import SIB

    for file, key, n_clusters in ("w1000", "X_train", 20), ("w100", "X", 4):
        x = sparse.csr_matrix(np.load(DATA_DIRECTORY / "news20" / f"{file}.npz")[key], dtype=float)
        x = x[x.getnnz(axis=1) > 0]
        for row_weights in "counts", "equal":
            sib = SIB(n_clusters, uniform_prior=row_weights == "equal", random_state=0)
            options = {"n_clusters": n_clusters, "row_weights": row_weights}
            (seconds, sib_seconds), (result, _) = measure_best_times(
                partial(daskdep.information_bottleneck, x, **options),
                partial(sib.fit, x),
                repeats=2,
            )
            joint = x if row_weights == "counts" else x.multiply(1 / x.sum(axis=1))
            information, sib_information = (
                compute_information(joint.T @ np.eye(n_clusters)[labels])
                for labels in (result["labels"].values, sib.labels_)
            )
            case = f"{file}, {n_clusters} clusters, row_weights={row_weights}"
            yield make_speedup_row(case, seconds, "sib", sib_seconds)
            yield Row("information in nats", f"{information:.4f}", f"sib: {sib_information:.4f}")


def case_iteration(scratch):
    x, y, truth = make_paired_blobs(np.random.default_rng(0), 1_000_000, 20, 20, center_std=0.7)
    prepared = prepare_views(daskdep.dependency_clustering.bind(x, y).open())
    blocks, subsample, joint = (
        prepared.persist_augmented_blocks(),
        prepared.subsample,
        np.hstack([x, y]),
    )
    indices = subsample.rows.indices
    warnings.simplefilter("ignore", ConvergenceWarning)
    for covariance, covariance_type in ("shared", "tied"), ("per_cluster", "full"):
        statistics = MixtureStatistics.from_labels(
            subsample.augmented_views, truth[indices], 20, covariance == "shared"
        )
        baseline = GaussianMixture(20, covariance_type=covariance_type, max_iter=1, random_state=0)
        baseline.fit(joint[indices])
        # `fit` ends with an additional E step, so one iteration is timed through its two parts.
        times, _ = measure_best_times(
            partial(take_em_step, blocks, "em", EmState(statistics)),
            lambda baseline=baseline: baseline._m_step(joint, baseline._e_step(joint)[1]),
            repeats=1,
        )
        case = f"one EM iteration, 1,000,000 × (20 + 20), 20 clusters, {covariance}"
        yield make_speedup_row(case, times[0], f"GaussianMixture {covariance_type}", times[1])


def case_large(scratch):
    def make_block(rng, row_count):
        arrays = zip(
            ("x", "y", "truth"), make_paired_blobs(rng, row_count, 8, 20, 1.5), strict=True
        )
        return {name: values.astype(np.float32) for name, values in arrays}

    def compute_labels(call, output):
        return call()[output].values

    for n_samples in 500_000, 5_000_000:
        stores = write_store(scratch / f"{n_samples}.zarr", make_block, n_samples, 100_000)
        x, y, truth = stores["x"], stores["y"], zarr.open_array(stores["truth"])[:]
        pairs = draw_constraints(np.random.default_rng(0), truth, 2000)
        calls = [
            (partial(daskdep.dependency_clustering, x, y), "labels"),
            (partial(daskdep.associative_clustering, x, y), "x/labels"),
            (partial(daskdep.constrained_clustering, x, **pairs), "labels"),
        ]
        with start_workers() as client:
            for call, output in calls:
                with PeakMonitor(client) as peak:
                    labels, seconds = time_call(compute_labels, call, output)
                yield Row(
                    f"{call.func.name}, {n_samples:,} rows, 20 features per view",
                    f"{format_seconds(seconds)}, ARI {adjusted_rand_score(truth, labels):.4f}",
                    f"peak {peak.megabytes:.0f} MB per worker, {peak.spilled:.0f} bytes spilled",
                )


def case_clustering(scratch):
    """Run `hsic_clustering` on the teapot images and the USPS digits."""
    teapots = np.load(DATA_DIRECTORY / "teapots" / "teapots100.npz")["images"].reshape(100, -1)
    cluster = partial(daskdep.hsic_clustering, n_clusters=10, scale=False)
    result, seconds = time_call(cluster, teapots, structure="ring")
    steps = (result["labels"] - np.roll(result["labels"], 1)).to_numpy() % 10
    yield Row(
        "teapots, ring of 10", f"steps {steps[steps > 0].tolist()} in {format_seconds(seconds)}"
    )
    digits = np.load(DATA_DIRECTORY / "usps" / "usps.npz")["X_train"] / 1000
    for n_samples in 2000, 5000:
        x = digits[:n_samples].reshape(n_samples, -1)
        result, seconds = time_call(cluster, x)
        bandwidth = float(result["x/bandwidth"])
        baseline = make_pipeline(
            KernelPCA(kernel="rbf", gamma=0.5 / bandwidth**2), KMeans(10, n_init=10, random_state=0)
        )
        baseline_labels, baseline_seconds = time_call(baseline.fit_predict, x)
        kernel = compute_centered_gaussian_kernel(x, bandwidth)
        objective, baseline_objective = (
            compute_objective(kernel, labels, np.eye(10))
            for labels in (result["labels"], baseline_labels)
        )
        case = f"{n_samples:,} digits, flat, objective ratio {objective / baseline_objective:.5f}"
        yield make_speedup_row(case, seconds, "KernelPCA and KMeans", baseline_seconds)


def case_clustering_large(scratch):
    """Run `hsic_clustering` as a job."""
    centers = 3 * np.random.default_rng(0).standard_normal((10, 20))

    def make_block(rng, row_count):
        truth = rng.choice(10, row_count, p=np.arange(1, 11) / 55)
        return {"x": centers[truth] + rng.standard_normal((row_count, 20)), "truth": truth}

    def run_job(store, address):
        out = f"{scratch}/{uuid.uuid4().hex}.zarr"
        job = daskdep.submit("hsic_clustering", store, out=out, scheduler=address, n_clusters=10)
        job.wait()
        return job

    with start_workers() as client:
        for n_samples in 100_000, 1_000_000:
            stores = write_store(scratch / f"{n_samples}.zarr", make_block, n_samples, 50_000)
            with PeakMonitor(client) as peak:
                job, seconds = time_call(run_job, stores["x"], client.scheduler.address)
            truth = zarr.open_array(stores["truth"])[:]
            score = adjusted_rand_score(truth, job.result()["labels"].values)
            yield Row(
                f"{n_samples:,} × 20, 10 clusters",
                f"ARI {score:.4f}, {format_seconds(seconds)}, peak {peak.megabytes:.0f} MB",
            )
