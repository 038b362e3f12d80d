"""Embeds rows against the fixed landmarks of a Sammon mapping."""

from typing import NamedTuple

import numpy as np

from daskdep.methods.metric._tiling import Array, split_rows, subdivide_blocks
from daskdep.views import BlockDataset, RowBlock, RowOutput
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.line_metric import LineMetric
from daskdep_workers.kernels.metric.shortest_paths import (
    compute_all_shortest_paths,
    compute_min_plus_product,
)
from daskdep_workers.kernels.metric.stress import (
    compute_euclidean_distances,
    compute_stress_sums,
    embed_against_landmarks,
)
from daskdep_workers.patterns import add_summaries, map_tasks

MAX_ALL_LANDMARK_ROWS = 2500
"""Up to this many samples, all are landmarks by default, and distances are always float64."""
BATCH_ROWS = 512
TARGET_BLOCK_ROWS = 8192


class SammonMetric(NamedTuple):
    """The metric that a mapping preserves: Euclidean, or the learning metric of `mixture`.

    It takes points, which are rows of x in the first case and their logits in the second.
    """

    mixture: ClassMixture | None = None
    n_steps: int = 1
    is_graph: bool = False

    def make_points(self, x: np.ndarray) -> np.ndarray:
        return x if self.mixture is None else self.mixture.compute_logits(x)

    def compute_line_distances(
        self, starts: np.ndarray, ends: np.ndarray, allows_float32: bool
    ) -> np.ndarray:
        if self.mixture is None:
            return compute_euclidean_distances(starts, ends)
        metric = LineMetric(self.mixture.class_proportions, self.n_steps, allows_float32)
        return metric.compute_cross_distances(starts, ends)

    def compute_pairwise_distances(self, points: np.ndarray) -> np.ndarray:
        if self.mixture is None:
            return compute_euclidean_distances(points, points)
        metric = LineMetric(self.mixture.class_proportions, self.n_steps)
        distances = metric.compute_pairwise_distances(points)
        return compute_all_shortest_paths(distances) if self.is_graph else distances


class EmbeddedBatch(NamedTuple):
    batch_index: int
    points: np.ndarray
    embedding: np.ndarray


class LandmarkEmbedder(NamedTuple):
    """Embeds each row where its stress against the embedded landmarks is minimal."""

    metric: SammonMetric
    landmark_points: np.ndarray
    landmark_embedding: np.ndarray
    min_distance: float
    landmark_paths: np.ndarray | None
    """The shortest path lengths between the landmarks, if `path="graph"`."""
    allows_float32: bool

    @classmethod
    def from_landmarks(
        cls,
        metric: SammonMetric,
        landmarks: np.ndarray,
        landmark_embedding: np.ndarray,
        min_distance: float,
        fitted_row_count: int,
    ) -> LandmarkEmbedder:
        points = metric.make_points(landmarks)
        paths = metric.compute_pairwise_distances(points) if metric.is_graph else None
        allows_float32 = fitted_row_count > max(len(landmarks), MAX_ALL_LANDMARK_ROWS)
        return cls(metric, points, landmark_embedding, min_distance, paths, allows_float32)

    def embed_dataset(self, data: BlockDataset) -> dict[str, Array]:
        outputs = {"embedding": RowOutput(self.landmark_embedding.shape[1:])}
        data = subdivide_blocks(data, TARGET_BLOCK_ROWS)
        return data.map_rows(self._embed_block, outputs, name="embed")

    def compute_stress(self, x: np.ndarray) -> float:
        """Embed the rows of `x`, and return the normalized stress over all their pairs."""
        batches = split_rows(x, 2 * BATCH_ROWS)
        embeddings = map_tasks(self._embed_rows, batches, name="embed")
        embedded = BlockCollection[EmbeddedBatch](
            [
                EmbeddedBatch(index, self.metric.make_points(batch), embeddings[index])
                for index, batch in enumerate(batches)
            ]
        )
        stress, distance_sum = embedded.reduce_pairs(self._sum_stress, add_summaries, name="stress")
        return float(stress / distance_sum)

    def _embed_block(self, rows: RowBlock) -> dict[str, np.ndarray]:
        return {"embedding": self._embed_rows(rows["x"])}

    def _embed_rows(self, x: np.ndarray) -> np.ndarray:
        embeddings = []
        for batch in split_rows(x, BATCH_ROWS):
            distances = self._compute_landmark_distances(self.metric.make_points(batch))
            embeddings.append(
                embed_against_landmarks(distances, self.landmark_embedding, self.min_distance)
            )
        return np.vstack(embeddings)

    def _compute_line_distances(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.metric.compute_line_distances(starts, ends, self.allows_float32)

    def _compute_landmark_distances(self, points: np.ndarray) -> np.ndarray:
        lines = self._compute_line_distances(points, self.landmark_points)
        return lines if self.landmark_paths is None else _join_paths(lines, self.landmark_paths)

    def _sum_stress(self, rows: EmbeddedBatch, columns: EmbeddedBatch) -> np.ndarray:
        distances = self._compute_line_distances(rows.points, columns.points)
        if self.landmark_paths is not None:
            last_edges = self._compute_line_distances(self.landmark_points, columns.points)
            paths = _join_paths(self._compute_landmark_distances(rows.points), last_edges)
            distances = np.minimum(distances, paths)
        embedded = compute_euclidean_distances(rows.embedding, columns.embedding)
        if rows.batch_index == columns.batch_index:
            distances, embedded = np.triu(distances, 1), np.triu(embedded, 1)
        return compute_stress_sums(distances, embedded, self.min_distance)


def _join_paths(to_landmarks: np.ndarray, from_landmarks: np.ndarray) -> np.ndarray:
    """Return the length of the shortest path through any landmark."""
    landmarks = np.tile(np.arange(len(from_landmarks)), (len(to_landmarks), 1))
    return compute_min_plus_product(landmarks, to_landmarks, from_landmarks)
