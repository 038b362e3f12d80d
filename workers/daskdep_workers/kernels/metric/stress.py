"""Sammon's stress: Σ (d - o)² / d over pairs at distance d in the data and o in the embedding."""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily

MIN_RELATIVE_DISTANCE = 1e-6
"""Times the mean distance, it is `min_distance`: no pair has a weight above 1 / `min_distance`."""
DUPLICATE_TOLERANCE = 1e-3
"""Distances up to this fraction of `min_distance` are rounding error between duplicate rows."""
ROW_START_COUNT = 4
MAX_ROW_ITER = 50
OVERRELAXATION_FACTOR = 1.7


def compute_euclidean_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distances between two sets of rows. Those within rounding error of 0 are 0."""
    squared_norms = np.einsum("np,np->n", first, first), np.einsum("np,np->n", second, second)
    return _convert_products_to_distances(first @ second.T, *squared_norms)


@compile_lazily
def _convert_products_to_distances(
    products: np.ndarray, row_squares: np.ndarray, column_squares: np.ndarray
) -> np.ndarray:
    for i in range(len(row_squares)):
        for j in range(len(column_squares)):
            squared = row_squares[i] + column_squares[j] - 2 * products[i, j]
            is_nonzero = squared > 1e-14 * (row_squares[i] + column_squares[j])
            products[i, j] = np.sqrt(squared) if is_nonzero else 0.0
    return products


def compute_classical_mds(
    distances: np.ndarray, n_components: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the leading principal coordinates (classical multidimensional scaling)."""
    from scipy.sparse.linalg import eigsh

    gram = -0.5 * distances**2
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    if len(gram) <= max(300, 10 * n_components):
        values, vectors = np.linalg.eigh(gram)
    else:
        values, vectors = eigsh(gram, n_components, which="LA", v0=rng.standard_normal(len(gram)))
    return vectors[:, ::-1][:, :n_components] * np.sqrt(np.maximum(values[::-1][:n_components], 0))


class SammonStress(NamedTuple):
    """The stress divided by Σ d, as a function of `embedding.T.ravel()`."""

    distances: np.ndarray
    distance_sum: float
    min_distance: float
    laplacian_factor: tuple[np.ndarray, bool]
    """The Cholesky factor of the Hessian of the quadratic that majorizes the stress."""

    @classmethod
    def from_distances(cls, distances: np.ndarray) -> SammonStress:
        from scipy.linalg import cho_factor

        distance_sum, min_distance = distances.sum() / 2, MIN_RELATIVE_DISTANCE * distances.mean()
        laplacian = np.maximum(distances, min_distance)
        np.divide(-2 / distance_sum, laplacian, out=laplacian)
        np.fill_diagonal(laplacian, 0)
        np.fill_diagonal(laplacian, -laplacian.sum(axis=1))
        # The stress is invariant to translation, so the Laplacian alone is singular.
        laplacian += 2 / distance_sum / distances.mean()
        return cls(distances, distance_sum, min_distance, cho_factor(laplacian.T, overwrite_a=True))

    def compute_loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the normalized stress and its gradient."""
        coordinates = point.reshape(-1, len(self.distances))
        stress, gradient = _compute_stress(coordinates, self.distances, self.min_distance)
        return stress / self.distance_sum, gradient.ravel() / self.distance_sum

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        """Solve with the Laplacian, because close pairs have far more curvature than others."""
        from scipy.linalg import cho_solve

        columns = gradient.reshape(-1, len(self.distances)).T
        return cho_solve(self.laplacian_factor, columns, check_finite=False).T.ravel()


@compile_lazily
def _compute_stress(
    coordinates: np.ndarray, distances: np.ndarray, min_distance: float
) -> tuple[float, np.ndarray]:
    """Return the unnormalized stress and its gradient, for components by rows."""
    n_components, row_count = coordinates.shape
    stress, gradient = 0.0, np.zeros((n_components, row_count))
    for i in range(1, row_count):
        # The buffer holds the squared embedded distances, then the gradient's coefficients.
        buffer, targets = np.zeros(i), distances[i]
        for axis in range(n_components):
            own, others = coordinates[axis, i], coordinates[axis]
            for j in range(i):
                buffer[j] += (own - others[j]) ** 2
        for j in range(i):
            embedded = np.sqrt(buffer[j]) + 1e-9 * min_distance
            buffer[j] = 2 * (embedded - targets[j]) / (max(targets[j], min_distance) * embedded)
            stress += 0.5 * buffer[j] * embedded * (embedded - targets[j])
        for axis in range(n_components):
            own, others = coordinates[axis, i], coordinates[axis]
            axis_gradient, own_gradient = gradient[axis], 0.0
            for j in range(i):
                term = buffer[j] * (own - others[j])
                own_gradient += term
                axis_gradient[j] -= term
            axis_gradient[i] += own_gradient
    return stress, gradient


def compute_stress_sums(
    distances: np.ndarray, embedded_distances: np.ndarray, min_distance: float
) -> np.ndarray:
    """Return the numerator and the denominator of the normalized stress over a tile of pairs."""
    errors = (distances - embedded_distances) ** 2 / np.maximum(distances, min_distance)
    return np.array([errors.sum(), distances.sum()])


def embed_against_landmarks(
    distances: np.ndarray, landmark_embedding: np.ndarray, min_distance: float
) -> np.ndarray:
    """Embed each row by minimizing its stress against fixed landmarks, by majorization.

    A row starts at the best of its nearest landmarks. A duplicate of a landmark stays there.
    """
    rows, remaining, nearest = np.arange(len(distances)), distances.copy(), []
    for _ in range(min(ROW_START_COUNT, len(landmark_embedding))):
        nearest.append(remaining.argmin(axis=1))
        remaining[rows, nearest[-1]] = np.inf
    embedding = landmark_embedding[nearest[0]]
    distinct_rows = np.flatnonzero(distances[rows, nearest[0]] > DUPLICATE_TOLERANCE * min_distance)
    starts = landmark_embedding[np.column_stack(nearest)]
    landmark_coordinates = landmark_embedding.T.copy()
    _minimize_row_stress(
        distances, landmark_coordinates, min_distance, distinct_rows, starts, embedding
    )
    return embedding


@compile_lazily
def _minimize_row_stress(
    distances: np.ndarray,
    landmark_coordinates: np.ndarray,
    min_distance: float,
    rows: np.ndarray,
    starts: np.ndarray,
    embedding: np.ndarray,
) -> None:
    """Update `embedding[rows]` in place."""
    n_components, landmark_count = landmark_coordinates.shape
    # The buffer holds the embedded distances, then the coefficients of the update.
    buffer, weights = np.empty(landmark_count), np.empty(landmark_count)

    def store_distances(point: np.ndarray) -> None:
        for j in range(landmark_count):
            buffer[j] = (1e-9 * min_distance) ** 2
        for axis in range(n_components):
            own, others = point[axis], landmark_coordinates[axis]
            for j in range(landmark_count):
                buffer[j] += (own - others[j]) ** 2
        for j in range(landmark_count):
            buffer[j] = np.sqrt(buffer[j])

    for i in rows:
        targets, point, min_stress, total_weight = distances[i], embedding[i], np.inf, 0.0
        for j in range(landmark_count):
            weights[j] = 1 / max(targets[j], min_distance)
            total_weight += weights[j]
        for start in range(starts.shape[1]):
            store_distances(starts[i, start])
            stress = 0.0
            for j in range(landmark_count):
                stress += weights[j] * (targets[j] - buffer[j]) ** 2
            if stress < min_stress:
                min_stress = stress
                for axis in range(n_components):
                    point[axis] = starts[i, start, axis]
        for _ in range(MAX_ROW_ITER):
            store_distances(point)
            for j in range(landmark_count):
                buffer[j] = weights[j] * (targets[j] / buffer[j] - 1)
            step_norm = 0.0
            for axis in range(n_components):
                own, others, descent = point[axis], landmark_coordinates[axis], 0.0
                for j in range(landmark_count):
                    descent += buffer[j] * (own - others[j])
                point[axis] += OVERRELAXATION_FACTOR * descent / total_weight
                step_norm += abs(descent / total_weight)
            if step_norm < 10 * min_distance:
                break
