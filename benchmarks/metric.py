"""Learning metrics: accuracy on public data, speed against other libraries, and large inputs."""

import json
import shutil
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import zarr
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score, mutual_info_score
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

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
from daskdep.methods.metric import _distance_matrices
from daskdep_workers.kernels.contingency import compute_row_distributions, count_pairs
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.line_metric import LineMetric

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
TEST_ROWS = 1000
WARMUP_ROWS = 2000


def _load_landsat():
    table = pd.read_csv(DATA_DIRECTORY / "landsat" / "landsat.csv.gz")
    y = pd.factorize(table.pop("classes"))[0]
    return table.to_numpy(float), y


def _split_train_test(x, y, seed):
    test, train = np.split(np.random.default_rng(seed).permutation(len(x)), [TEST_ROWS])
    return x[train], y[train], x[test], y[test]


def case_landsat(scratch):
    yield from _compare_test_scores("landsat", *_split_train_test(*_load_landsat(), 0), scale=True)


def case_landsat_splits(scratch):
    splits = [_split_train_test(*_load_landsat(), seed) for seed in range(8)]
    scores = np.array([_compute_cluster_information(*split, scale=True) for split in splits])
    (score, baseline), gains = scores.mean(axis=0), scores[:, 0] - scores[:, 1]
    yield Row(
        "landsat: mutual information of 10 clusters, 8 splits",
        f"{score:.3f}",
        f"k-means: {baseline:.3f}",
        f"{score - baseline:+.3f}, from {gains.min():+.3f} to {gains.max():+.3f}",
    )


def case_usps(scratch):
    digits = np.load(DATA_DIRECTORY / "usps" / "usps.npz")
    x, y = digits["X_train"].reshape(-1, 256) / 1000, digits["y_train"].astype(int)
    yield from _compare_test_scores("usps", *_split_train_test(x, y, 0), scale=False)


def _compute_cluster_information(x, y, x_test, y_test, scale):
    """Return the test scores of discriminative clustering and of the best of 10 k-means runs."""
    result = daskdep.discriminative_clustering(x, y, n_clusters=10, scale=scale)
    labels, std = daskdep.transform(result, x=x_test)["labels"], x.std(axis=0) if scale else 1
    kmeans_labels = KMeans(10, n_init=10, random_state=0).fit(x / std).predict(x_test / std)
    return mutual_info_score(y_test, labels), mutual_info_score(y_test, kmeans_labels)


def _compare_test_scores(name, x, y, x_test, y_test, scale):
    def fit_and_transform(method, output, target):
        result = method(x, target, scale=scale)
        return result[output].values, daskdep.transform(result, x=x_test)[output].values

    def compute_knn_error(train_embedding, test_embedding):
        return 1 - KNeighborsClassifier(5).fit(train_embedding, y).score(test_embedding, y_test)

    def compute_log_likelihood(train_units, test_units):
        table = count_pairs(train_units, y, (400, y.max() + 1))
        return np.log(compute_row_distributions(table, 1)[test_units, y_test]).mean()

    error, baseline = (
        compute_knn_error(*fit_and_transform(daskdep.sammon, "embedding", target))
        for target in (y, None)
    )
    case = f"{name}: 5-NN error on the Sammon embedding"
    yield Row(case, f"{error:.1%}", f"Euclidean: {baseline:.1%}", f"{error / baseline:.2f}×")

    score, baseline = _compute_cluster_information(x, y, x_test, y_test, scale)
    case = f"{name}: mutual information of 10 clusters, nats"
    yield Row(case, f"{score:.3f}", f"k-means: {baseline:.3f}", f"{score - baseline:+.3f}")

    score, baseline = (
        compute_log_likelihood(*fit_and_transform(daskdep.som, "unit", target))
        for target in (y, None)
    )
    case = f"{name}: log p(class given SOM unit)"
    yield Row(case, f"{score:.3f}", f"Euclidean: {baseline:.3f}", f"{score - baseline:+.3f}")

    error = compute_knn_error(*fit_and_transform(daskdep.informative_components, "embedding", y))
    lda = LinearDiscriminantAnalysis(n_components=2).fit(x, y)
    baseline = compute_knn_error(lda.transform(x), lda.transform(x_test))
    case = f"{name}: 5-NN error on 2 informative components"
    yield Row(case, f"{error:.1%}", f"LDA: {baseline:.1%}", f"{error / baseline:.2f}×")


def case_stress(scratch):
    directory = DATA_DIRECTORY / "lifecyclesavings"
    table = pd.read_csv(directory / "lifecyclesavings.csv", index_col=0)
    reference = json.loads((directory / "reference.json").read_text())["sammon"]
    distances, embedded = pdist(table / table.std()), pdist(daskdep.sammon(table)["embedding"])
    stress = ((distances - embedded) ** 2 / distances).sum() / distances.sum()
    baseline = f"R, run to convergence: {reference['stress_niter1000_tol1e10']:.11f}"
    yield Row("lifecyclesavings: Sammon stress", f"{stress:.11f}", baseline)


def _compute_line_distances_by_row(mixture, x, n_steps):
    """The NumPy baseline: one row against all others at a time, with interpolated logits."""
    logits, directed = mixture.compute_logits(x), np.zeros((len(x), len(x)))
    for row, start in enumerate(logits):
        change = logits - start
        for step in range(n_steps):
            current = start + change * (step / n_steps)
            memberships = np.exp(current - current.max(axis=1, keepdims=True))
            memberships /= memberships.sum(axis=1, keepdims=True)
            probabilities, weighted = memberships @ mixture.class_proportions, memberships * change
            scores = weighted @ mixture.class_proportions / probabilities
            scores -= weighted.sum(axis=1, keepdims=True)
            directed[row] += np.sqrt((probabilities * scores**2).sum(axis=1)) / n_steps
    return (directed + directed.T) / 2


def case_lines(scratch):
    rng = np.random.default_rng(0)
    centers, proportions = rng.normal(size=(30, 36)), rng.dirichlet(np.full(6, 0.3), 30)
    mixture = ClassMixture.from_centers(centers, 1.5, np.ones(30), proportions)
    x = rng.normal(size=(1500, 36))

    def compute_distances(allows_float32):
        metric = LineMetric(proportions, 10, allows_float32)
        return metric.compute_pairwise_distances(mixture.compute_logits(x))

    with threadpool_limits(1):
        (baseline_seconds,), (expected,) = measure_best_times(
            partial(_compute_line_distances_by_row, mixture, x, 10), repeats=1
        )
        times, matrices = measure_best_times(
            partial(compute_distances, True), partial(compute_distances, False)
        )
    for name, seconds, matrix in zip(
        ("float32 (default)", "float64"), times, matrices, strict=True
    ):
        error = np.abs(matrix - expected).max()
        case = f"1,500² line distances on one core, {name}, error {error:.0e}"
        yield make_speedup_row(case, seconds, "NumPy by rows", baseline_seconds)


def _compute_scipy_shortest_paths(lengths):
    # In a dense input, csgraph would take the zero length between duplicate rows for no edge.
    graph = csgraph.csgraph_from_dense(lengths.astype(float), null_value=np.inf)
    paths = csgraph.floyd_warshall(graph, directed=False)
    return np.minimum(paths, paths.T)


def case_shortest_paths(scratch):
    """The CPU time of a whole call with the built-in Floyd-Warshall, and with SciPy's."""
    x = np.random.default_rng(0).standard_normal((1000, 16))
    y = _compute_sectors(x)

    def measure_cpu_seconds():
        start = time.process_time()
        daskdep.learning_metric(x, y, path="graph")
        return time.process_time() - start

    daskdep.learning_metric(x[:60], y[:60], path="graph", n_kernels=6, bandwidth=1)  # Compiles.
    seconds = measure_cpu_seconds()
    with patch.object(
        _distance_matrices, "compute_all_shortest_paths", _compute_scipy_shortest_paths
    ):
        scipy_seconds = measure_cpu_seconds()
    case = 'learning_metric, path="graph", 1,000 × 16, CPU time'
    yield make_speedup_row(case, seconds, "with csgraph.floyd_warshall", scipy_seconds)


def case_minisom(scratch):
    from minisom import MiniSom

    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 16)) + 3 * rng.normal(size=(10, 16))[rng.integers(10, size=20_000)]
    x = (x - x.mean(axis=0)) / x.std(axis=0)

    def format_errors(codebook):
        distances = cdist(x, codebook.reshape(400, 16))
        positions = np.array(np.divmod(np.argpartition(distances, 1, axis=1)[:, :2], 20))
        is_nonadjacent = (np.ptp(positions, axis=2) > 1).any(axis=0)
        return f"{distances.min(axis=1).mean():.3f}, {is_nonadjacent.mean():.3f}"

    def fit_minisom(sigma):
        som = MiniSom(20, 20, 16, sigma=sigma, random_seed=0)
        som.pca_weights_init(x)
        som.train(x, 5 * len(x), random_order=True)
        return som.get_weights()

    for sigma, parameters in (3, {}), (1, {"radius": 0.4}):
        fit_som = partial(daskdep.som, x, shape=(20, 20), **parameters)
        (seconds,), (result,) = measure_best_times(fit_som)
        (minisom_seconds,), (weights,) = measure_best_times(partial(fit_minisom, sigma), repeats=1)
        case = f"SOM 20 × 20 on 20,000 × 16, radius {result.attrs['parameters']['radius']}"
        name, errors = f"MiniSom, sigma {sigma}", format_errors(result["x/codebook"].values)
        yield make_speedup_row(case, seconds, name, minisom_seconds)
        yield Row(
            "quantization and topographic errors", errors, f"{name}: {format_errors(weights)}"
        )


def _make_sector_block(rng, row_count):
    """Six classes by the angle in the first two of 16 features, with 2% of the labels redrawn."""
    x = rng.standard_normal((row_count, 16))
    is_redrawn = rng.random(row_count) < 0.02
    return {"x": x, "y": np.where(is_redrawn, rng.integers(6, size=row_count), _compute_sectors(x))}


def _compute_sectors(x):
    return (np.arctan2(x[:, 1], x[:, 0]) // (np.pi / 3)).astype(int) % 6


def _run_large_jobs(scratch, method, row_count, evaluate, **parameters):
    """Run jobs on two 1 GB workers: a warm-up, then a tenth of `row_count`, then all of it."""
    with start_workers() as client:
        for size in WARMUP_ROWS, row_count // 10, row_count:
            directory = scratch / f"{method}_{size}"
            views = write_store(directory / "in.zarr", _make_sector_block, size, 100_000)
            with PeakMonitor(client) as peak:
                start = time.perf_counter()
                job = daskdep.submit(
                    method, views["x"], views["y"], out=directory / "out.zarr", **parameters
                )
                job.wait()
                duration = format_seconds(time.perf_counter() - start)
            if size > WARMUP_ROWS:
                sectors = _compute_sectors(zarr.open_array(views["x"])[:, :2])
                cost = f"{duration}, {peak.megabytes:.0f} MB, {peak.spilled} B spilled"
                yield Row(f"{method}, {size:,} rows", cost, evaluate(job.result(), sectors))
            shutil.rmtree(directory)


def case_matrix(scratch):
    def evaluate_result(result, sectors):
        nearest = np.argsort(result["distance"][:1000].values, axis=1)[:, 1:11]
        purity = (sectors[nearest] == sectors[:1000, None]).mean()
        n_steps = result.attrs["chosen"]["n_steps"]
        return f"{purity:.1%} of the 10 nearest in the same sector; n_steps={n_steps}"

    yield from _run_large_jobs(scratch, "learning_metric", 30_000, evaluate_result)


def case_neighbors(scratch):
    def evaluate_result(result, sectors):
        logits, neighbors = result["logits"].values, result["neighbors"][:200].values
        metric = LineMetric(result["y/kernel_shares"].values, 10)
        exact = np.argsort(metric.compute_cross_distances(logits[:200], logits), axis=1)[:, 1:16]
        recall = (exact[:, :, None] == neighbors[:, None]).any(axis=2).mean()
        purity = (sectors[neighbors] == sectors[:200, None]).mean()
        return f"recall {recall:.1%} of the exact 15; {purity:.1%} in the same sector"

    yield from _run_large_jobs(scratch, "learning_metric", 200_000, evaluate_result, n_neighbors=15)


def case_sammon(scratch):
    def evaluate_result(result, sectors):
        embedding, half = result["embedding"].values, len(sectors) // 2
        classifier = KNeighborsClassifier(5).fit(embedding[:half], sectors[:half])
        return f"5-NN accuracy {classifier.score(embedding[half:], sectors[half:]):.1%}"

    yield from _run_large_jobs(scratch, "sammon", 100_000, evaluate_result)


def case_som(scratch):
    def evaluate_result(result, sectors):
        table = count_pairs(result["unit"].values, sectors, (400, 6))
        return f"unit purity {table.max(axis=1).sum() / len(sectors):.1%}"

    yield from _run_large_jobs(scratch, "som", 2_000_000, evaluate_result)


def case_clustering(scratch):
    def evaluate_result(result, sectors):
        return f"adjusted Rand index {adjusted_rand_score(sectors, result['labels'].values):.3f}"

    yield from _run_large_jobs(scratch, "discriminative_clustering", 2_000_000, evaluate_result)


def case_components(scratch):
    def evaluate_result(result, sectors):
        explained = (result["x/loadings"].values[:2] ** 2).sum(axis=1).min()
        return f"{explained:.2%} of each informative feature's variance explained"

    yield from _run_large_jobs(scratch, "informative_components", 2_000_000, evaluate_result)
