"""Parses the `structure` parameter of `hsic_clustering`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from daskdep.errors import InputError
from daskdep_workers.kernels.clustering.hsic_objective import LabelStructure
from daskdep_workers.kernels.clustering.trees import ClusterTree, NestedNumbers

type StructureWithTree = tuple[LabelStructure, ClusterTree | None]
"""The tree is None unless the structure is a hierarchy."""

MAX_CLUSTERS = 512
MAX_AUTO_CLUSTERS = 64
"""The upper bound when `n_clusters` is selected automatically."""
INVALID_LIST_MESSAGE = (
    "structure as a list must be branching factors such as [2, 3], nested lists that hold each of "
    "0..n_clusters-1 once, or a symmetric matrix."
)


def make_tree_structure(tree: ClusterTree) -> LabelStructure:
    """Return the structure whose objective is the sum of the flat ones at all levels of `tree`."""
    lengths = tree.to_ultrametric().lengths
    return LabelStructure(tree.compute_membership()[:-1], np.diag(lengths[:-1]))


def make_named_structure(name: str, n_clusters: int) -> StructureWithTree:
    """Return the structure called `name`. "learn" starts from the flat one."""
    if name == "hierarchy":
        return _make_hierarchy(_bisect_recursively(range(n_clusters)), n_clusters)
    if name not in ("chain", "ring"):
        return LabelStructure.make_flat(n_clusters), None
    distances = np.abs(np.arange(n_clusters) - np.arange(n_clusters)[:, None])
    if name == "ring":
        distances = np.minimum(distances, n_clusters - distances)
    return LabelStructure.from_label_kernel(np.maximum(2.0 - distances, 0)), None


def parse_structure_list(structure: list[NestedNumbers]) -> StructureWithTree:
    """Interpret `structure` as branching factors, a hierarchy or a label kernel, in that order."""
    values = list(_flatten_numbers(structure))
    factors = [item for item in structure if isinstance(item, int) and item >= 2]
    if len(factors) == len(structure):
        check_cluster_limit(n_clusters := math.prod(factors))
        return _make_hierarchy(np.arange(n_clusters).reshape(factors).tolist(), n_clusters)
    if len(values) > 1 and sorted(values) == list(range(len(values))):
        check_cluster_limit(len(values))
        return _make_hierarchy(structure, len(values))
    size = len(structure)
    is_square = all(isinstance(row, list) and len(row) == size > 1 for row in structure)
    if not is_square or len(values) != size**2:
        raise InputError(INVALID_LIST_MESSAGE)
    check_cluster_limit(size)
    return _parse_label_kernel(np.array(values, np.float64).reshape(size, size)), None


def check_cluster_limit(n_clusters: int) -> None:
    if n_clusters > MAX_CLUSTERS:
        raise InputError(f"n_clusters={n_clusters:,} exceeds the limit of {MAX_CLUSTERS}.")


def _make_hierarchy(nested: NestedNumbers, n_clusters: int) -> StructureWithTree:
    tree = ClusterTree.from_nested_lists(nested, n_clusters)
    return make_tree_structure(tree), tree


def _parse_label_kernel(matrix: np.ndarray) -> LabelStructure:
    if not np.allclose(matrix, matrix.T, atol=1e-9 * np.abs(matrix).max()):
        raise InputError(INVALID_LIST_MESSAGE)
    eigenvalues = np.linalg.eigvalsh(matrix)
    if not eigenvalues[0] >= -1e-8 * eigenvalues[-1] < 0:
        raise InputError(
            "structure as a label kernel must be positive semidefinite and nonzero, but its "
            f"smallest eigenvalue is {eigenvalues[0]:.3g}. Increase its diagonal."
        )
    return LabelStructure.from_label_kernel((matrix + matrix.T) / 2)


def _flatten_numbers(item: object) -> Iterator[float]:
    if isinstance(item, list) and item:
        for child in item:
            yield from _flatten_numbers(child)
    elif isinstance(item, int | float) and math.isfinite(item):
        yield item
    else:
        raise InputError(INVALID_LIST_MESSAGE)


def _bisect_recursively(leaves: Sequence[int]) -> NestedNumbers:
    if len(leaves) == 1:
        return leaves[0]
    middle = (len(leaves) + 1) // 2
    return [_bisect_recursively(leaves[:middle]), _bisect_recursively(leaves[middle:])]
