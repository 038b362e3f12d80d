"""Minimum-cost labeling of a graph whose edges are must-link and cannot-link constraints."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily

if TYPE_CHECKING:
    from scipy.sparse import csr_array

PROPAGATION_SWEEPS = 8
MAX_LOCAL_SEARCH_SWEEPS = 300
HARD_CONSTRAINT_WEIGHT = 1e6
"""The cost of violating a hard constraint, in nats."""
MIN_COST_DECREASE = 1e-9
"""Smaller differences are rounding error."""


class ConstraintGraph(NamedTuple):
    """Directed edges, two per constraint, sorted by source node.

    An edge with a positive weight (cannot-link) costs that weight if its labels are equal. An edge
    with a negative weight (must-link) costs the absolute weight if they differ.
    """

    indptr: np.ndarray
    """The index of each node's first edge, as in a CSR matrix."""
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    reverse_edges: np.ndarray
    """The index of the edge in the opposite direction."""
    components: np.ndarray
    """Each node's connected component."""

    @classmethod
    def from_edges(cls, n_nodes: int, edges: np.ndarray, weights: np.ndarray) -> ConstraintGraph:
        sources, targets = np.concatenate([edges, edges[:, ::-1]]).T
        order = np.argsort(sources, kind="stable")
        return cls(
            indptr=np.searchsorted(sources[order], np.arange(n_nodes + 1)),
            sources=sources[order],
            targets=targets[order],
            weights=np.tile(weights, 2)[order],
            reverse_edges=np.argsort(order)[(order + len(edges)) % max(len(order), 1)],
            components=label_components(n_nodes, edges),
        )

    @property
    def n_nodes(self) -> int:
        return len(self.components)

    def find_violations(self, labels: np.ndarray) -> np.ndarray:
        """Return the mask of violated edges."""
        return (labels[self.sources] == labels[self.targets]) == (self.weights > 0)

    def compute_penalties(self, labels: np.ndarray) -> np.ndarray:
        """Return, for each node, half the cost of its violated edges."""
        costs = np.abs(self.weights) * self.find_violations(labels) / 2
        return np.bincount(self.sources, costs, len(labels))

    def assign_labels(self, costs: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
        """Return low-cost labels for `costs`, nodes by labels; never worse than `previous`."""
        edges = self.indptr, self.targets, self.weights
        candidates = [_propagate_beliefs(costs, *edges, self.reverse_edges)]
        if previous is not None:
            candidates.append(previous.copy())
        component_costs = []
        for labels in candidates:
            _improve_labels_in_place(costs, *edges, labels)
            node_costs = costs[np.arange(len(labels)), labels] + self.compute_penalties(labels)
            component_costs.append(np.bincount(self.components, node_costs))
        is_improved = component_costs[0] < component_costs[-1] - MIN_COST_DECREASE
        return np.where(is_improved[self.components], candidates[0], candidates[-1])


def label_components(n_nodes: int, edges: np.ndarray) -> np.ndarray:
    """Return each node's connected component."""
    from scipy.sparse.csgraph import connected_components

    adjacency = build_adjacency_matrix(n_nodes, edges)
    return connected_components(adjacency, directed=False)[1].astype(np.int64)


def build_adjacency_matrix(n_nodes: int, edges: np.ndarray) -> csr_array:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(edges)), tuple(edges.T)), shape=(n_nodes, n_nodes))


@compile_lazily
def _propagate_beliefs(
    costs: np.ndarray,
    indptr: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    reverse_edges: np.ndarray,
) -> np.ndarray:
    """Run min-sum belief propagation in alternating node order.

    A final sweep decodes each node's label, conditional on the labels decoded before it.
    """
    n_nodes, n_labels = costs.shape
    incoming, belief = np.zeros((len(targets), n_labels)), np.empty(n_labels)
    labels = np.full(n_nodes, -1)
    for sweep in range(PROPAGATION_SWEEPS + 1):
        is_decoding = sweep == PROPAGATION_SWEEPS
        for index in range(n_nodes):
            node = n_nodes - 1 - index if sweep % 2 else index
            belief[:] = costs[node]
            for edge in range(indptr[node], indptr[node + 1]):
                for label in range(n_labels):
                    belief[label] += incoming[edge, label]
            if is_decoding:
                labels[node] = belief.argmin()
            for edge in range(indptr[node], indptr[node + 1]):
                best_label, lowest, second_lowest = 0, np.inf, np.inf
                for label in range(n_labels):
                    value = belief[label] - incoming[edge, label]
                    if value < lowest:
                        best_label, lowest, second_lowest = label, value, lowest
                    elif value < second_lowest:
                        second_lowest = value
                weight, message = weights[edge], incoming[reverse_edges[edge]]
                for label in range(n_labels):
                    if is_decoding:
                        message[label] = weight if label == labels[node] else 0.0
                    elif weight > 0:
                        margin = second_lowest - lowest
                        message[label] = min(weight, margin) if label == best_label else 0.0
                    else:
                        margin = belief[label] - incoming[edge, label] - lowest
                        message[label] = min(margin, -weight)
    return labels


@compile_lazily
def _improve_labels_in_place(
    costs: np.ndarray,
    indptr: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Run iterated conditional modes; at a local minimum, increase the violated hard weights."""
    n_nodes, n_labels = costs.shape
    weights, node_costs, current = weights.copy(), np.empty(n_labels), labels.copy()
    min_violation_count = len(weights) + 1
    for _ in range(MAX_LOCAL_SEARCH_SWEEPS):
        move_count = 0
        for node in range(n_nodes):
            node_costs[:] = costs[node]
            for edge in range(indptr[node], indptr[node + 1]):
                node_costs[current[targets[edge]]] += weights[edge]
            best_label = node_costs.argmin()
            if node_costs[best_label] < node_costs[current[node]] - MIN_COST_DECREASE:
                current[node], move_count = best_label, move_count + 1
        if move_count:
            continue
        violation_count = 0
        for node in range(n_nodes):
            for edge in range(indptr[node], indptr[node + 1]):
                is_hard = weights[edge] >= HARD_CONSTRAINT_WEIGHT
                if is_hard and current[node] == current[targets[edge]]:
                    weights[edge] += HARD_CONSTRAINT_WEIGHT
                    violation_count += 1
        if violation_count < min_violation_count:
            labels[:], min_violation_count = current, violation_count
        if not violation_count:
            return
