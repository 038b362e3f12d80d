"""The search for each row's best-matching units in a self-organizing map."""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.memberships import iter_center_scores, iter_row_batches
from daskdep_workers.kernels.metric.class_mixture import ClassMixture
from daskdep_workers.kernels.metric.fisher import compute_hellinger_embedding
from daskdep_workers.kernels.metric.line_metric import LineMetric, compute_local_distances

HELLINGER_WEIGHT = 16
"""The weight of the Hellinger embeddings' inner product, against the squared local distance."""
MEMBERSHIP_WEIGHT = 0.2
"""See `compute_hellinger_embedding`."""

type UnitSearch = EuclideanUnitSearch | FisherUnitSearch


class UnitMatches(NamedTuple):
    best: np.ndarray
    second_best: np.ndarray
    """-1 unless `with_second_best` is set."""
    distances: np.ndarray
    """To the best unit."""


class EuclideanUnitSearch:
    """Matches by Euclidean distance, among all units."""

    def match_rows(
        self, x: np.ndarray, codebook: np.ndarray, *, with_second_best: bool = False
    ) -> UnitMatches:
        best, second_best = np.empty(len(x), np.int64), np.full(len(x), -1)
        for batch, scores in iter_center_scores(x, codebook):
            scores.argmax(axis=1, out=best[batch])
            if with_second_best:
                scores[np.arange(len(scores)), best[batch]] = -np.inf
                scores.argmax(axis=1, out=second_best[batch])
        distances = self.compute_distances(x, codebook, best[:, None])[:, 0]
        return UnitMatches(best, second_best, distances)

    def compute_distances(
        self, x: np.ndarray, codebook: np.ndarray, units: np.ndarray
    ) -> np.ndarray:
        """Return the distance from each `x[i]` to `codebook[units[i]]`."""
        squares = np.empty(units.shape)
        for batch in iter_row_batches(len(x), units.shape[1] * x.shape[1]):
            differences = codebook.take(units[batch], axis=0) - x[batch, None]
            squares[batch] = np.einsum("nup,nup->nu", differences, differences)
        return np.sqrt(squares)


class FisherUnitSearch(NamedTuple):
    """Matches by the directed line distance, among candidates selected by the local distance.

    The rank of J is below the number of classes, so a unit far beyond a class boundary can have a
    small local distance. Adding the distance between the Hellinger embeddings excludes such units.
    """

    mixture: ClassMixture
    n_steps: int
    n_candidates: int

    @property
    def metric(self) -> LineMetric:
        return LineMetric(self.mixture.class_proportions, self.n_steps)

    def match_rows(
        self, x: np.ndarray, codebook: np.ndarray, *, with_second_best: bool = False
    ) -> UnitMatches:
        unit_logits = self.mixture.compute_logits(codebook)
        unit_embedding = self._embed_logits(unit_logits)
        matches = UnitMatches(np.empty(len(x), np.int64), np.full(len(x), -1), np.empty(len(x)))
        for batch in iter_row_batches(len(x), max(len(codebook) // 4, 16)):
            logits = self.mixture.compute_logits(x[batch])
            candidates = self._select_candidates(logits, unit_logits, unit_embedding)
            distances = self.metric.compute_candidate_distances(
                logits, unit_logits, candidates, directed=True
            )
            order = np.argsort(distances, axis=1, kind="stable")[:, :2]
            nearest = np.take_along_axis(candidates, order, 1)
            matches.best[batch], matches.distances[batch] = nearest[:, 0], distances.min(axis=1)
            if with_second_best:
                matches.second_best[batch] = nearest[:, 1]
        return matches

    def compute_distances(
        self, x: np.ndarray, codebook: np.ndarray, units: np.ndarray
    ) -> np.ndarray:
        """Return the symmetric line distance between each `x[i]` and `codebook[units[i]]`."""
        logits, unit_logits = self.mixture.compute_logits(x), self.mixture.compute_logits(codebook)
        return self.metric.compute_candidate_distances(logits, unit_logits, units)

    def _embed_logits(self, logits: np.ndarray) -> np.ndarray:
        proportions = self.mixture.class_proportions
        return compute_hellinger_embedding(logits, proportions, MEMBERSHIP_WEIGHT)

    def _select_candidates(
        self, logits: np.ndarray, unit_logits: np.ndarray, unit_embedding: np.ndarray
    ) -> np.ndarray:
        count = min(self.n_candidates, len(unit_logits))
        scores = compute_local_distances(logits, unit_logits, self.mixture.class_proportions)
        if self.n_steps > 1:
            # All embeddings have the same norm, so inner products determine their distances.
            scores *= scores
            scores -= HELLINGER_WEIGHT * self._embed_logits(logits) @ unit_embedding.T
        return np.argpartition(scores, count - 1, axis=1)[:, :count]
