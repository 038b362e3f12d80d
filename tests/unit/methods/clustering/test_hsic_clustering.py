from itertools import combinations, pairwise, product

import dask.array as da
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import daskdep
from daskdep.methods.clustering._kernel_clusters import compute_kernel_features
from daskdep.methods.clustering._label_structures import make_named_structure, parse_structure_list
from daskdep.methods.clustering._segments import find_segments
from daskdep.stats.kernel_approximation import scan_and_fit_kernels
from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums
from tests.unit.methods.clustering.reference import (
    compute_centered_gaussian_kernel,
    compute_objective,
)

RING_KERNEL = [[2, 1, 0, 1], [1, 2, 1, 0], [0, 1, 2, 1], [1, 0, 1, 2]]


def make_blobs(centers, sizes, rng):
    truth = rng.permutation(np.repeat(np.arange(len(centers)), sizes))
    return centers[truth] + rng.standard_normal((len(truth), centers.shape[1])), truth


def make_hierarchical_blobs(rng, sizes):
    """Return eight clusters, which are closer the more leading bits their labels share."""
    axes, leaves = np.linalg.qr(rng.standard_normal((20, 20)))[0], np.arange(8)
    centers = 30 * axes[leaves // 4] + 15 * axes[2 + leaves // 2] + 7 * axes[6:14]
    return make_blobs(centers, sizes, rng)


def collect_clades(result, truth):
    """Return the set of true labels in each subtree of the result's tree."""
    labels, parents = result["labels"].to_numpy(), result["tree/parent"].to_numpy()
    clades = [set(truth[labels == node].tolist()) for node in range(len(parents))]
    for node, parent in enumerate(parents[:-1]):
        clades[parent] |= clades[node]
    return set(map(frozenset, clades))


def find_starts_on_coarse_grid(x, n_segments, max_candidates):
    data, kernels = scan_and_fit_kernels(daskdep.hsic_clustering.bind(x).open())
    feature_map = compute_kernel_features(data, kernels["x"], None, n_segments or 0).feature_map
    return find_segments(data, feature_map, n_segments, max_candidates)[0]


@pytest.mark.parametrize("name", ["flat", "chain", "ring", "hierarchy"])
def test_move_gains_match_objective_differences(name):
    features = np.random.default_rng(0).standard_normal((15, 4))
    structure, labels = make_named_structure(name, 5)[0], np.arange(15) % 5
    labels[0] = 1

    def evaluate_labels(labels):
        label_kernel = structure.compute_label_kernel(np.bincount(labels))
        return compute_objective(features @ features.T, labels, label_kernel)

    norms, sums = (features**2).sum(axis=1), ClusterSums.from_labels(features, labels, 5)
    gains = structure.compute_move_gains(features, norms, labels, sums)
    for row, cluster in product(range(15), range(5)):
        moved = np.where(np.arange(15) == row, cluster, labels)
        expected = evaluate_labels(moved) - evaluate_labels(labels)
        assert gains[row, cluster] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        (make_named_structure("ring", 4)[0], RING_KERNEL),
        (make_named_structure("chain", 3)[0], [[2, 1, 0], [1, 2, 1], [0, 1, 2]]),
        (make_named_structure("hierarchy", 4)[0], np.kron(np.eye(2), [[1.5, 0.5], [0.5, 1.5]])),
        (parse_structure_list([2, 2])[0], np.kron(np.eye(2), [[1.5, 0.5], [0.5, 1.5]])),
    ],
)
def test_label_kernel_at_equal_sizes(structure, expected):
    np.testing.assert_allclose(structure.compute_label_kernel(np.ones(len(expected))), expected)


def test_explicit_label_kernel_reaches_exhaustive_optimum():
    x = np.random.default_rng(0).standard_normal((7, 2))
    result = daskdep.hsic_clustering(x, structure=RING_KERNEL, scale=False)
    kernel = compute_centered_gaussian_kernel(x)
    labelings = (labels for labels in product([0], *[range(4)] * 6) if len(set(labels)) == 4)
    optimum = max(compute_objective(kernel, labels, RING_KERNEL) for labels in labelings)
    assert compute_objective(kernel, result["labels"], RING_KERNEL) == pytest.approx(optimum)
    assert float(result["objective"]) == pytest.approx(optimum)


def test_flat_objective_is_at_least_that_of_kernel_kmeans():
    x = np.random.default_rng(0).exponential(size=(400, 6))
    kernel = compute_centered_gaussian_kernel(x)
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    features = eigenvectors * np.sqrt(np.abs(eigenvalues))
    kmeans_labels = KMeans(8, n_init=10, random_state=0).fit_predict(features)
    labels = daskdep.hsic_clustering(x, n_clusters=8, scale=False)["labels"]
    baseline = compute_objective(kernel, kmeans_labels, np.eye(8))
    assert compute_objective(kernel, labels, np.eye(8)) >= baseline


@pytest.mark.parametrize("seed", range(3))
def test_ring_orders_teapot_images_by_rotation_angle(shared_data, seed):
    images = np.load(shared_data / "teapots" / "teapots100.npz")["images"]
    order = np.random.default_rng(seed).permutation(100)
    result = daskdep.hsic_clustering(
        images[order], n_clusters=10, structure="ring", scale=False, seed=seed
    )
    labels = result["labels"].to_numpy()[np.argsort(order)]
    steps = (labels - np.roll(labels, 1)) % 10
    assert steps[steps > 0].tolist() in ([1] * 10, [9] * 10)


def test_chain_preserves_separated_clusters_of_unequal_size():
    centers = 10.0 * np.arange(6)[:, None] * [1, 1]
    x, truth = make_blobs(centers, [20, 90, 30, 25, 80, 60], np.random.default_rng(0))
    labels = daskdep.hsic_clustering(x, n_clusters=6, structure="chain")["labels"]
    assert (labels == truth).all() or (labels == 5 - truth).all()


def test_chain_labels_are_monotonic_along_curve():
    angles = np.sort(np.random.default_rng(0).uniform(0, 4, 300))
    x = np.c_[np.cos(angles), np.sin(angles)]
    steps = np.diff(daskdep.hsic_clustering(x, n_clusters=6, structure="chain")["labels"])
    assert steps[steps != 0].tolist() in ([1] * 5, [-1] * 5)


@pytest.mark.parametrize("sizes", [40, [15, 60, 30, 80, 20, 25, 70, 40]])
@pytest.mark.parametrize("structure", ["hierarchy", "learn", [[[0, 7], [1, 6]], [[2, 5], [3, 4]]]])
def test_hierarchy_is_recovered(structure, sizes):
    x, truth = make_hierarchical_blobs(np.random.default_rng(0), sizes)
    result = daskdep.hsic_clustering(x, n_clusters=8, structure=structure)
    assert adjusted_rand_score(truth, result["labels"]) > 0.99
    expected = {frozenset(range(a, a + size)) for size in (1, 2, 4, 8) for a in range(0, 8, size)}
    assert collect_clades(result, truth) == expected
    assert result["newick"].item().count("(") == 7


def test_spectral_relaxation_bounds_objective():
    centers = np.array([[0, 0], [9, 0], [9, 9], [0, 9]])
    x, truth = make_blobs(centers, 50, np.random.default_rng(0))
    result = daskdep.hsic_clustering(x, n_clusters=4, structure="ring", spectral=True, scale=False)
    assert adjusted_rand_score(truth, result["labels"]) == 1
    eigenvalues = np.linalg.eigvalsh(compute_centered_gaussian_kernel(x))[-4:]
    bound = eigenvalues @ np.linalg.eigvalsh(RING_KERNEL)
    assert float(result["relaxed_objective"]) == pytest.approx(bound, rel=1e-5)
    assert result["objective"] < bound
    corner_labels = [int(result["labels"][truth == corner][0]) for corner in range(4)]
    assert set(np.diff(corner_labels) % 4) in ({1}, {3})


def test_segments_reach_exhaustive_optimum():
    x = np.random.default_rng(0).standard_normal((14, 2))
    kernel = compute_centered_gaussian_kernel(x)
    labelings = (np.digitize(range(14), starts) for starts in combinations(range(1, 14), 3))
    expected = max(labelings, key=lambda labels: compute_objective(kernel, labels, np.eye(4)))
    result = daskdep.hsic_clustering(x, n_clusters=4, structure="segments", scale=False)
    np.testing.assert_array_equal(result["labels"], expected)


def test_coarse_grid_finds_exact_changes_of_mean_and_variance():
    rng, boundaries = np.random.default_rng(0), [0, 411, 1203, 1500, 2000]
    segments = zip(pairwise(boundaries), [0, 3, 0, 0], [1, 1, 1, 4], strict=True)
    x = np.vstack([rng.normal(mean, std, (b - a, 2)) for (a, b), mean, std in segments])
    exact = daskdep.hsic_clustering(x, n_clusters=4, structure="segments")["start"]
    np.testing.assert_array_equal(find_starts_on_coarse_grid(x, 4, max_candidates=40), exact)
    np.testing.assert_allclose(exact, boundaries[:-1], atol=3)


def test_lazy_input_with_many_unequal_clusters():
    rng = np.random.default_rng(0)
    x, truth = make_blobs(8 * rng.standard_normal((20, 8)), rng.integers(100, 1200, 20), rng)
    lazy = da.from_array(x, chunks=(3000, 8))
    result = daskdep.hsic_clustering(lazy, n_clusters=20, n_restarts=2)
    assert isinstance(result["labels"].data, da.Array)
    assert adjusted_rand_score(truth, result["labels"]) > 0.999
    np.testing.assert_array_equal(np.bincount(result["labels"]), result["size"])
    np.testing.assert_array_equal(daskdep.transform(result, x=x)["labels"], result["labels"])


@pytest.mark.parametrize("n_clusters", [5, 24])
def test_cluster_count_is_selected(n_clusters):
    x, _ = make_blobs(20 * np.eye(n_clusters), 200 // n_clusters, np.random.default_rng(0))
    assert daskdep.hsic_clustering(x, n_restarts=1).attrs["chosen"]["n_clusters"] == n_clusters


def test_segment_count_is_selected_on_exact_and_coarse_grid():
    means = np.repeat([0.0, 2, 0, 2, -1], [30, 301, 97, 250, 122])
    x = means[:, None] + np.random.default_rng(0).standard_normal((800, 2))
    exact = daskdep.hsic_clustering(x, structure="segments")["start"]
    for starts in exact, find_starts_on_coarse_grid(x, None, max_candidates=256):
        np.testing.assert_allclose(starts, [0, 30, 331, 428, 678], atol=3)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_clusters": 5}, "4 distinct samples"),
        ({"structure": RING_KERNEL, "n_clusters": 3}, "structure has 4 clusters"),
        ({"structure": [[1, 2], [2, 1]]}, "semidefinite"),
        ({"structure": [[0, 1], [1, 2], []]}, "nested lists"),
        ({"structure": [[2, 1], [0, 2]]}, "symmetric"),
        ({"structure": [100, 100]}, "limit"),
        ({"structure": "segments", "spectral": True}, "no spectral"),
    ],
)
def test_invalid_parameters_raise(parameters, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.hsic_clustering(np.arange(20.0) % 4, **parameters)
