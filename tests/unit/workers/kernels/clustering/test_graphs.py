from itertools import combinations, product

import numpy as np
import pytest

from daskdep_workers.kernels.clustering.coloring import color_graph
from daskdep_workers.kernels.clustering.pair_constraints import ConstraintGraph
from daskdep_workers.kernels.clustering.trees import ClusterTree


@pytest.mark.parametrize("seed", range(10))
def test_belief_propagation_is_optimal_on_tree(seed):
    rng = np.random.default_rng(seed)
    edges = rng.permutation(6)[[(node, rng.integers(node)) for node in range(1, 6)]]
    weights, costs = 3 * rng.normal(size=5), 3 * rng.random((6, 3))

    def compute_cost(labels):
        is_violated = np.equal(*labels[edges].T) == (weights > 0)
        return costs[np.arange(6), labels].sum() + np.abs(weights) @ is_violated

    labels = ConstraintGraph.from_edges(6, edges, weights).assign_labels(costs)
    optimum = min(map(compute_cost, np.array([*product(range(3), repeat=6)])))
    assert compute_cost(labels) == pytest.approx(optimum)


@pytest.mark.parametrize("n_colors", [2, 3])
def test_coloring_matches_exhaustive_search(n_colors):
    rng, colorings = np.random.default_rng(0), np.array([*product(range(n_colors), repeat=8)])
    outcomes = set()
    for edge_count in rng.integers(4, 20, size=60):
        edges = rng.permutation([*combinations(range(8), 2)])[:edge_count]
        colors = color_graph(edges, n_colors)
        outcomes.add(colors is None)
        assert (colors is not None) == np.not_equal(*colorings[:, edges].T).all(axis=0).any()
        assert colors is None or all(n_colors > colors[a] != colors[b] for a, b in edges)
    assert outcomes == {True, False}


def test_neighbor_joining_recovers_tree_metric():
    tree = ClusterTree.from_nested_lists([[[0, 3], 1], [[2, 4], [5, 6]]], 7)
    tree = tree._replace(lengths=np.random.default_rng(0).uniform(0.1, 2, len(tree.parents)))

    def compute_distances(tree):
        kernel = tree.compute_kernel()
        return kernel.diagonal() + kernel.diagonal()[:, None] - 2 * kernel

    expected = compute_distances(tree)
    actual = compute_distances(ClusterTree.from_distances(expected))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_newick_format():
    assert ClusterTree.from_nested_lists([[0, 1], 2], 3).to_newick() == "(2:2,(0:1,1:1):1);"
