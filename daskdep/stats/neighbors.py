"""Parallel nearest-neighbor searches among points that are in memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, product, starmap

import numpy as np

from daskdep_workers.kernels.kmeans import fit_kmeans
from daskdep_workers.kernels.neighbor_graph import sort_neighbors
from daskdep_workers.kernels.neighbors import (
    MAX_KD_TREE_FEATURES,
    find_nearest_neighbors,
    find_neighbors_in_cell,
)
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.patterns import map_tasks

MIN_TASK_BYTES = 3 * 2**20
MAX_PENDING_TASKS = 8
CELL_ROWS = 1024
"""The mean number of points in a cell of the inverted-file index."""
SEARCHED_CELL_COUNT = 8
"""The number of cells that are searched for each query."""
TRAINING_ROWS_PER_CELL = 24
MAX_TILE_ROWS = 4096
QUERY_BATCH_SIZE = 1024
SELECTION_FLOPS_PER_PAIR = 128
"""The cost of selecting the nearest points, in addition to that of the matrix product."""

type ArrayArguments = tuple[np.ndarray, ...]


def stream_tasks[Value](
    function: Callable[..., Value], calls: Iterable[ArrayArguments], name: str
) -> Iterator[Value]:
    """Yield `function(*arguments)` for each of `calls`, in order.

    `calls` is consumed a few tasks at a time, so its arguments may be copies of large data.
    """
    run_calls = partial(_run_calls, function)
    for tasks in batched(_group_calls(calls), MAX_PENDING_TASKS, strict=False):
        for values in map_tasks(run_calls, tasks, name=name, checkpoint=False):
            yield from values


def _group_calls(calls: Iterable[ArrayArguments]) -> Iterator[list[ArrayArguments]]:
    group, nbytes = [], 0
    for arguments in calls:
        group.append(arguments)
        nbytes += sum(array.nbytes for array in arguments)
        if nbytes >= MIN_TASK_BYTES:
            yield group
            group, nbytes = [], 0
    if group:
        yield group


def _run_calls[Value](function: Callable[..., Value], calls: list[ArrayArguments]) -> list[Value]:
    return list(starmap(function, calls))


def find_approximate_neighbors(
    points: np.ndarray, queries: np.ndarray, n_neighbors: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of `n_neighbors` near points for each query, by increasing distance.

    If there are many points and many queries, it uses an inverted-file index: a query is compared
    only with the points of its nearest k-means cells.
    """
    neighbors = np.zeros((len(queries), n_neighbors), np.int32)
    distances = np.full(neighbors.shape, np.inf, points.dtype)
    tiles = [
        tile
        for cell in _assign_cells(points, queries, rng)
        for tile in product(
            *(np.array_split(rows, len(rows) // MAX_TILE_ROWS + 1) for rows in cell)
        )
        if all(map(len, tile))
    ]
    calls = ((points[point_indices], queries[rows]) for point_indices, rows in tiles)
    results = stream_tasks(partial(find_neighbors_in_cell, n_neighbors), calls, "neighbors")
    for (point_indices, rows), (tile_neighbors, tile_distances) in zip(tiles, results, strict=True):
        candidates = np.hstack([neighbors[rows], point_indices[tile_neighbors]])
        candidate_distances = np.hstack([distances[rows], tile_distances])
        nearest = np.argsort(candidate_distances, axis=1, kind="stable")[:, :n_neighbors]
        neighbors[rows] = np.take_along_axis(candidates, nearest, 1)
        distances[rows] = np.take_along_axis(candidate_distances, nearest, 1)
    return neighbors


def _assign_cells(
    points: np.ndarray, queries: np.ndarray, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each cell, the indices of its points and of the queries that search it."""
    cell_count = len(points) // CELL_ROWS
    if cell_count <= 2 * SEARCHED_CELL_COUNT or len(queries) <= MAX_TILE_ROWS:
        return [(np.arange(len(points)), np.arange(len(queries)))]
    training = points[rng.choice(len(points), TRAINING_ROWS_PER_CELL * cell_count, replace=False)]
    centers = fit_kmeans(training.astype(np.float64), cell_count, rng)
    centers = np.unique(centers, axis=0).astype(points.dtype)
    point_groups = _group_by_nearest_centers(points, centers, 1)
    query_groups = _group_by_nearest_centers(
        queries, centers, min(SEARCHED_CELL_COUNT, len(centers))
    )
    return list(zip(point_groups, query_groups, strict=True))


def _group_by_nearest_centers(
    points: np.ndarray, centers: np.ndarray, count: int
) -> list[np.ndarray]:
    """Return, for each center, the points that have it among their `count` nearest centers."""
    cells = find_nearest_neighbors(centers, count, points).ravel().astype(np.int16)
    stops = np.bincount(cells, minlength=len(centers)).cumsum()
    return np.split(np.argsort(cells, kind="stable").astype(np.int32) // count, stops[:-1])


def find_sorted_neighbors(points: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Return the nearest other points of each of the distinct `points`, by increasing distance."""
    n_points, n_features = points.shape
    # A k-d tree is built for each batch, so it gets a single one.
    batch_size = n_points if n_features <= MAX_KD_TREE_FEATURES else QUERY_BATCH_SIZE
    neighbors = map_tasks(
        partial(find_nearest_neighbors, points, min(n_neighbors + 1, n_points)),
        [points[rows] for rows in iter_slices(n_points, batch_size)],
        name="neighbors",
        flops_per_item=batch_size * n_points * (2 * n_features + SELECTION_FLOPS_PER_PAIR),
    )
    return sort_neighbors(points, np.concatenate(neighbors))


def find_unique_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in order of first occurrence, and each row's index among them.

    Rows are rounded to float32, so that the rounding error of centering does not break ties.
    """
    scale = 2.0 ** np.frexp(np.abs(values).max())[1]
    rounded = np.ascontiguousarray(values / scale, np.float32) + np.float32(0)
    keys = rounded.view(np.dtype((np.void, rounded.strides[0]))).ravel()
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    unique_rows = scale * rounded[np.sort(first_indices)].astype(np.float64)
    return unique_rows, np.argsort(np.argsort(first_indices))[inverse]
