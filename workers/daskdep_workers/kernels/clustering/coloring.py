"""Exact graph coloring, which decides whether cannot-link constraints are feasible."""

from collections.abc import Iterator

import numpy as np

type AdjacencySets = dict[int, set[int]]

MAX_NODE_VISITS = 3_000_000
"""The search budget for one connected component: about one second."""
MAX_MINIMIZED_EDGES = 200
"""Reducing an infeasible subset to a minimal one takes one search per edge."""


class SearchLimitError(Exception):
    """The search exceeded `MAX_NODE_VISITS` without deciding feasibility."""


def color_graph(edges: np.ndarray, n_colors: int) -> dict[int, int] | None:
    """Return a color for each node of `edges`, or None if `n_colors` are too few.

    Nodes with fewer than `n_colors` neighbors can always be colored last. The others are colored
    by backtracking, starting with the node that has the fewest available colors (DSATUR).
    """
    neighbors = _build_adjacency_sets(edges)
    low_degree_nodes = _eliminate_low_degree_nodes(neighbors, n_colors)
    colors: dict[int, int] = {}
    uncolored = neighbors.keys() - set(low_degree_nodes)
    while uncolored:
        root = max(uncolored, key=lambda node: len(neighbors[node]))
        if not _color_component(neighbors, uncolored, colors, root, n_colors):
            return None
    for node in reversed(low_degree_nodes):
        colors[node] = min(set(range(n_colors)) - {colors.get(other) for other in neighbors[node]})
    return colors


def find_infeasible_subset(edges: np.ndarray, n_colors: int) -> np.ndarray:
    """Return the indices of an uncolorable subset of `edges`, which is minimal if it is small."""
    eliminated = _eliminate_low_degree_nodes(_build_adjacency_sets(edges), n_colors)
    subset = np.flatnonzero(~np.isin(edges, eliminated).any(axis=1))
    if len(subset) > MAX_MINIMIZED_EDGES:
        return subset
    for index in subset.copy():
        remaining = subset[subset != index]
        try:
            if color_graph(edges[remaining], n_colors) is None:
                subset = remaining
        except SearchLimitError:
            break
    return subset


def _build_adjacency_sets(edges: np.ndarray) -> AdjacencySets:
    neighbors: AdjacencySets = {}
    for first, second in edges.tolist():
        neighbors.setdefault(first, set()).add(second)
        neighbors.setdefault(second, set()).add(first)
    return neighbors


def _eliminate_low_degree_nodes(neighbors: AdjacencySets, n_colors: int) -> list[int]:
    """Return the nodes outside the k-core for k = `n_colors`, in order of elimination."""
    degrees = {node: len(others) for node, others in neighbors.items()}
    order = [node for node, degree in degrees.items() if degree < n_colors]
    for node in order:
        for other in neighbors[node]:
            degrees[other] -= 1
            if degrees[other] == n_colors - 1:
                order.append(other)
    return order


def _color_component(
    neighbors: AdjacencySets, uncolored: set[int], colors: dict[int, int], root: int, n_colors: int
) -> bool:
    """Color the component of `root`, updating `uncolored` and `colors`; return whether feasible.

    New colors are introduced in increasing order, which skips permutations of a coloring.
    """
    forbidden: dict[int, list[int]] = {}
    stack: list[tuple[int, Iterator[int], int]] = [(root, iter([0]), 0)]
    visit_count = 0
    while visit_count < MAX_NODE_VISITS:
        visit_count += len(forbidden) + 10
        node, candidates, used_count = stack[-1]
        if node in colors:
            del colors[node]
            for other in neighbors[node] & uncolored:
                forbidden[other].pop()
            uncolored.add(node)
        if (color := next(candidates, None)) is None:
            stack.pop()
            if not stack:
                return False
            continue
        colors[node], used_count = color, max(used_count, color + 1)
        uncolored.remove(node)
        for other in neighbors[node] & uncolored:
            forbidden.setdefault(other, []).append(color)
        frontier = [other for other in forbidden.keys() & uncolored if forbidden[other]]
        if not frontier:
            return True
        node = max(frontier, key=lambda other: (len(set(forbidden[other])), len(neighbors[other])))
        available = sorted(set(range(min(used_count + 1, n_colors))) - set(forbidden[node]))
        stack.append((node, iter(available), used_count))
    raise SearchLimitError
