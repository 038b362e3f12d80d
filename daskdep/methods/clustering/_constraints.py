"""Parses must-link and cannot-link pairs, and reports contradictory or infeasible ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field
from scipy.sparse.csgraph import breadth_first_order

from daskdep.errors import InputError
from daskdep.views import BlockDataset
from daskdep.views.labels import (
    format_label,
    format_labels,
    format_truncated,
    has_dates,
    normalize_index,
)
from daskdep_workers.kernels.clustering.coloring import (
    SearchLimitError,
    color_graph,
    find_infeasible_subset,
)
from daskdep_workers.kernels.clustering.pair_constraints import (
    HARD_CONSTRAINT_WEIGHT,
    ConstraintGraph,
    build_adjacency_matrix,
    label_components,
)

MAX_LISTED_PAIRS = 10
MAX_LISTED_CONTRADICTIONS = 3
MAX_ROW_INDEX = 2**40
"""Larger integers are dates in nanoseconds."""


def _convert_date_to_string(label: object) -> object:
    return str(label) if hasattr(label, "year") else label


SampleLabel = Annotated[int | float | str, BeforeValidator(_convert_date_to_string)]
SamplePairs = list[Annotated[list[SampleLabel], Field(min_length=2, max_length=2)]]


@dataclass(frozen=True)
class PairConstraints:
    """Constraints on the samples that appear in any pair, which are numbered from 0."""

    sample_indices: np.ndarray
    """The sorted indices of the constrained samples among all samples."""
    sample_labels: pd.Index
    must_link: np.ndarray
    cannot_link: np.ndarray
    nodes: np.ndarray
    """Each constrained sample's node in `graph`. Hard must-links merge samples into one node."""
    graph: ConstraintGraph
    is_hard: bool

    def find_violations(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the must-links and the cannot-links that `labels` violate."""
        return np.not_equal(*labels[self.must_link].T), np.equal(*labels[self.cannot_link].T)

    def has_hard_violations(self, node_labels: np.ndarray) -> bool:
        return self.is_hard and bool(self.graph.find_violations(node_labels).any())

    def check_contradictions(self) -> list[str]:
        """Find cannot-links within a must-link component: an error if hard, otherwise a note."""
        components = label_components(len(self.sample_indices), self.must_link)
        conflicts = self.cannot_link[np.equal(*components[self.cannot_link].T)]
        if not len(conflicts):
            return []
        descriptions = [
            f"cannot_link {self._format_pairs([pair])} conflicts with "
            f"must_link {self._format_pairs(self._find_must_link_path(*pair))}"
            for pair in conflicts[:MAX_LISTED_CONTRADICTIONS]
        ]
        if len(conflicts) > len(descriptions):
            descriptions.append(f"and {len(conflicts) - len(descriptions):,} more")
        message = f"The constraints are contradictory: {'; '.join(descriptions)}."
        if self.is_hard:
            raise InputError(f"{message} Correct them, or pass weight to make them soft.")
        return [message]

    def repair_labels(self, node_labels: np.ndarray, n_clusters: int) -> np.ndarray:
        """Recolor the components in which `node_labels` violate hard constraints."""
        graph, edges = self.graph, self.nodes[self.cannot_link]
        violated_components = graph.components[graph.sources[graph.find_violations(node_labels)]]
        distinct = np.sort(np.unique(np.sort(edges, axis=1), axis=0, return_index=True)[1])
        affected = distinct[np.isin(graph.components[edges[distinct, 0]], violated_components)]
        advice = "Increase n_clusters, or pass weight to make the constraints soft."
        try:
            colors = color_graph(edges[affected], n_clusters)
        except SearchLimitError:
            violated = self._format_pairs(self.cannot_link[np.equal(*node_labels[edges].T)])
            raise InputError(
                f"No assignment to n_clusters={n_clusters} that satisfies cannot_link was found "
                f"within the search limit. The best one violates {violated}. {advice}"
            ) from None
        if colors is None:
            subset = affected[find_infeasible_subset(edges[affected], n_clusters)]
            condition = ", given the must_link pairs" if len(self.must_link) else ""
            raise InputError(
                f"n_clusters={n_clusters} is infeasible for the cannot_link pairs "
                f"{self._format_pairs(self.cannot_link[subset])}{condition}. {advice}"
            )
        repaired = node_labels.copy()
        repaired[list(colors)] = list(colors.values())
        return repaired

    def _find_must_link_path(self, start: int, end: int) -> list[tuple[int, int]]:
        adjacency = build_adjacency_matrix(len(self.sample_indices), self.must_link)
        _, predecessors = breadth_first_order(adjacency, end, directed=False)
        path = [start]
        while path[-1] != end:
            path.append(predecessors[path[-1]])
        return list(pairwise(path))

    def _format_pairs(self, pairs: np.ndarray | Sequence[Sequence[int]]) -> str:
        labels = self.sample_labels
        listed = [
            f"({format_label(labels[first])}, {format_label(labels[second])})"
            for first, second in pairs[:MAX_LISTED_PAIRS]
        ]
        return format_truncated(listed, len(pairs))


def parse_constraints(
    data: BlockDataset,
    must_link: SamplePairs | None,
    cannot_link: SamplePairs | None,
    weight: float | None,
) -> PairConstraints:
    """Resolve the pairs to sample indices. With `weight=None` the constraints are hard."""
    must_indices = _resolve_pairs("must_link", must_link, data)
    cannot_indices = _resolve_pairs("cannot_link", cannot_link, data)
    if (is_loop := np.equal(*cannot_indices.T)).any():
        labels = format_labels(data.labels[cannot_indices[is_loop, 0]])
        raise InputError(f"cannot_link pairs a sample with itself: {labels}.")
    indices = np.unique(np.concatenate([must_indices, cannot_indices]))
    must, cannot = np.searchsorted(indices, must_indices), np.searchsorted(indices, cannot_indices)
    if weight is None:
        nodes = label_components(len(indices), must)
        edges, weights = nodes[cannot], np.full(len(cannot), HARD_CONSTRAINT_WEIGHT)
    else:
        nodes, edges = np.arange(len(indices)), np.concatenate([must, cannot])
        weights = np.repeat([-weight, weight], [len(must), len(cannot)]).astype(np.float64)
    graph = _build_simple_graph(nodes.max(initial=-1) + 1, edges, weights)
    is_hard = weight is None
    return PairConstraints(indices, data.labels[indices], must, cannot, nodes, graph, is_hard)


def _build_simple_graph(n_nodes: int, edges: np.ndarray, weights: np.ndarray) -> ConstraintGraph:
    """Drop self-loops and merge duplicate edges, as belief propagation requires."""
    is_proper = np.not_equal(*edges.T)
    signed_edges = np.column_stack([np.sort(edges, axis=1), weights > 0])[is_proper]
    unique_edges, inverse = np.unique(signed_edges, axis=0, return_inverse=True)
    merged_weights = np.bincount(inverse, weights[is_proper]).astype(np.float64)
    return ConstraintGraph.from_edges(n_nodes, unique_edges[:, :2], merged_weights)


def _resolve_pairs(name: str, pairs: SamplePairs | None, data: BlockDataset) -> np.ndarray:
    """Return sample indices. Integers in `pairs` are row indices unless labels are numeric."""
    if not pairs:
        return np.empty((0, 2), np.int64)
    labels = normalize_index(data.labels)
    requested = pd.Index([label for pair in pairs for label in pair])
    has_numeric_labels = labels.dtype.kind in "iuf"
    if requested.dtype.kind == "i" and not has_numeric_labels and requested.max() < MAX_ROW_INDEX:
        if dropped_count := data.dropped_counts["x"]:
            raise InputError(
                f"{name} must use sample labels, not row indices, because {dropped_count:,} "
                "samples of x were excluded."
            )
        indices = np.where(requested < len(labels), requested, -1)
    elif not labels.is_unique:
        duplicates = format_labels(labels[labels.duplicated()])
        raise InputError(f"{name} uses sample labels, but x has duplicate labels: {duplicates}.")
    elif labels.dtype.kind == "M":
        indices = labels.get_indexer(pd.to_datetime(requested, errors="coerce"))
    else:
        indices = (labels.astype(str) if has_dates(labels) else labels).get_indexer(requested)
    if (indices < 0).any():
        raise InputError(
            f"{name} refers to samples that are not in x or were excluded: "
            f"{format_labels(requested[indices < 0].unique())}. The labels of x are "
            f"{format_labels(labels)}."
        )
    return indices.reshape(-1, 2).astype(np.int64)
