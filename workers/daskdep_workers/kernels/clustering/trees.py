"""Rooted trees whose leaves are clusters: construction, label kernel and Newick format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

type NestedNumbers = float | Sequence[NestedNumbers]
type _UnrootedTree = list[dict[int, float]]
"""For each node, the branch length to each neighbor."""


class ClusterTree(NamedTuple):
    """The leaves are the first nodes. A parent follows its children, and the root is last."""

    parents: np.ndarray
    """-1 for the root."""
    lengths: np.ndarray
    """The length of the branch from each node to its parent."""

    @classmethod
    def from_nested_lists(cls, nested: NestedNumbers, n_leaves: int) -> ClusterTree:
        """Build the ultrametric tree of nested lists that hold each leaf index once."""
        parents = [-1] * n_leaves

        def add_subtree(item: NestedNumbers) -> int:
            if not isinstance(item, Sequence):
                return int(item)
            children = [add_subtree(child) for child in item]
            for child in children:
                parents[child] = len(parents)
            parents.append(-1)
            return len(parents) - 1

        add_subtree(nested)
        return cls(np.array(parents), np.ones(len(parents))).to_ultrametric()

    @classmethod
    def from_distances(cls, distances: np.ndarray) -> ClusterTree:
        """Build the tree by neighbor joining, with midpoint rooting."""
        n_leaves, branches = len(distances), _join_neighbors(distances)
        root = _insert_midpoint_root(branches, n_leaves)
        depths, parents, visited = _traverse_tree(branches, root)
        internal_nodes = [node for node in reversed(visited) if node >= n_leaves]
        order = np.array([*range(n_leaves), *internal_nodes])
        new_parents = np.append(np.argsort(order)[parents[order[:-1]]], -1)
        return cls(new_parents, depths[order] - depths[parents[order]])

    @property
    def n_leaves(self) -> int:
        return int(self.parents[:-1].min())

    def compute_membership(self) -> np.ndarray:
        """Return nodes by leaves: 1 where the leaf is in the node's subtree."""
        membership = np.eye(len(self.parents), self.n_leaves)
        for node, parent in enumerate(self.parents[:-1]):
            membership[parent] += membership[node]
        return membership

    def compute_kernel(self) -> np.ndarray:
        """Return, for each pair of leaves, the common length of their paths from the root."""
        membership = self.compute_membership()
        return membership.T * self.lengths @ membership

    def to_ultrametric(self) -> ClusterTree:
        """Return the same topology with integer branch lengths and all leaves at equal depth."""
        heights = np.zeros(len(self.parents))
        for node, parent in enumerate(self.parents[:-1]):
            heights[parent] = max(heights[parent], heights[node] + 1)
        return ClusterTree(self.parents, heights[self.parents] - heights)

    def to_newick(self) -> str:
        children: list[list[str]] = [[] for _ in self.parents]
        for node, parent in enumerate(self.parents[:-1]):
            subtree = f"({','.join(children[node])})" if children[node] else str(node)
            children[parent].append(f"{subtree}:{self.lengths[node]:.5g}")
        return f"({','.join(children[-1])});"


def _join_neighbors(distances: np.ndarray) -> _UnrootedTree:
    branches: _UnrootedTree = [{} for _ in distances]
    active = list(range(len(distances)))

    def add_branch(first: int, second: int, length: float) -> None:
        branches[first][second] = branches[second][first] = max(float(length), 0.0)

    while len(active) > 2:
        divergences = distances.sum(axis=1) / (len(active) - 2)
        criterion = distances - divergences - divergences[:, None]
        criterion[np.tril_indices(len(active))] = np.inf
        is_minimum = criterion <= criterion.min() + 1e-9 * distances.max()
        i, j = np.unravel_index(is_minimum.argmax(), criterion.shape)
        new_node, asymmetry = len(branches), (divergences[i] - divergences[j]) / 2
        branches.append({})
        add_branch(active[i], new_node, distances[i, j] / 2 + asymmetry)
        add_branch(active[j], new_node, distances[i, j] / 2 - asymmetry)
        distances = distances.copy()
        distances[i] = distances[:, i] = (distances[i] + distances[j] - distances[i, j]) / 2
        distances = np.delete(np.delete(distances, j, 0), j, 1)
        active[i] = new_node
        del active[j]
    add_branch(active[0], active[1], distances[0, 1])
    return branches


def _insert_midpoint_root(branches: _UnrootedTree, n_leaves: int) -> int:
    """Insert a node halfway between the two most distant leaves, and return its index."""
    first_leaf = int(_traverse_tree(branches, 0)[0][:n_leaves].argmax())
    depths, parents, _ = _traverse_tree(branches, first_leaf)
    node = int(depths[:n_leaves].argmax())
    midpoint = depths[node] / 2
    while depths[parents[node]] > midpoint:
        node = parents[node]
    root, parent = len(branches), parents[node]
    branches.append({node: depths[node] - midpoint, parent: midpoint - depths[parent]})
    for end, other_end in (node, parent), (parent, node):
        del branches[end][other_end]
        branches[end][root] = branches[root][end]
    return root


def _traverse_tree(branches: _UnrootedTree, root: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return each node's distance from `root`, its parent, and the breadth-first order."""
    depths, parents, visited = np.zeros(len(branches)), np.full(len(branches), root), [root]
    for node in visited:
        for child, length in branches[node].items():
            if child != parents[node]:
                depths[child], parents[child] = depths[node] + length, node
                visited.append(child)
    return depths, parents, visited
