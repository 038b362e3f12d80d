"""The iterative information bottleneck, which reassigns all rows in each pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import entr

from daskdep.methods.clustering._count_matrix import convert_to_counts
from daskdep.methods.clustering._sequential_bottleneck import sweep_columns
from daskdep.views import BlockDataset, RowBlock, RowOutput
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.clustering.bottleneck import (
    assign_hard_labels,
    compute_cluster_probabilities,
    compute_cluster_table,
    encode_one_hot,
)
from daskdep_workers.kernels.contingency import compute_mutual_information
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import IterationResult, run_iterations

INITIAL_SMOOTHING = 0.01
"""The fraction of each row that is distributed over all clusters before the soft iteration."""
MIN_COMPRESSION = 1e-12
"""Below this all clusters have merged, and the relative change of the objective is noise."""


class BottleneckState(NamedTuple):
    table: np.ndarray
    """The counts, clusters by features."""
    feature_probabilities: np.ndarray | None
    """Features by feature clusters, in the symmetric bottleneck."""
    compression: float = 0.0
    objective: float = 0.0

    @property
    def contingency(self) -> np.ndarray:
        """The counts, clusters by features or by feature clusters."""
        probabilities = self.feature_probabilities
        return self.table if probabilities is None else self.table @ probabilities

    def sort_clusters(self) -> tuple[BottleneckState, np.ndarray]:
        """Sort both kinds of cluster by decreasing total; also return the row clusters' order."""
        joint = self.contingency / self.table.sum()
        row_order, column_order = (
            np.argsort(-joint.sum(axis=axis).round(9), kind="stable") for axis in (1, 0)
        )
        probabilities = self.feature_probabilities
        probabilities = None if probabilities is None else probabilities[:, column_order]
        state = self._replace(table=self.table[row_order], feature_probabilities=probabilities)
        return state, row_order


@dataclass(frozen=True)
class IterativeBottleneck:
    """Assigns rows softly or, if `beta` is None, to the cluster with the largest gain."""

    beta: float | None
    prior: float
    """0 for the mutual information criterion."""

    def make_state(
        self,
        table: np.ndarray,
        feature_probabilities: np.ndarray | None,
        assignment_entropy: float = 0.0,
    ) -> BottleneckState:
        """Compute the objective. `assignment_entropy` is Σ row total × H(cluster | row)."""
        state, joint = BottleneckState(table, feature_probabilities), table / table.sum()
        compression = entr(joint.sum(axis=1)).sum() - assignment_entropy / table.sum()
        if feature_probabilities is not None:
            marginal = joint.sum(axis=0)
            conditional_entropy = marginal @ entr(feature_probabilities).sum(axis=1)
            compression += entr(marginal @ feature_probabilities).sum() - conditional_entropy
        information = compute_mutual_information(state.contingency)
        objective = information - compression / (self.beta or np.inf)
        return state._replace(compression=float(compression), objective=float(objective))

    def fit(
        self,
        blocks: BlockCollection[csr_array],
        state: BottleneckState,
        max_iter: int,
        tol: float,
        seed: int,
    ) -> IterationResult[BottleneckState]:
        """Iterate from the hard clusters of `state`."""
        if self.beta:
            # A zero count would permanently exclude from the cluster every row with that feature.
            table = state.table
            state = state._replace(table=table + INITIAL_SMOOTHING * (table.mean(axis=0) - table))
        return run_iterations(
            partial(self._take_step, blocks, seed),
            state,
            name="information_bottleneck",
            max_iter=max_iter,
            objective=attrgetter("objective"),
            tol=tol,
            until=lambda state: state.compression < MIN_COMPRESSION,
        )

    def assign_rows(self, state: BottleneckState, counts: csr_array) -> dict[str, np.ndarray]:
        """Return the output `labels` and, for soft clusters, `probability`."""
        features = state.feature_probabilities
        if self.beta is None:
            if features is not None:
                counts = counts @ encode_one_hot(features.argmax(axis=1), features.shape[1])
            return {"labels": assign_hard_labels(counts, state.contingency, self.prior)}
        aggregated = counts if features is None else counts @ features
        probability = compute_cluster_probabilities(aggregated, state.contingency, self.beta)
        return {"labels": probability.argmax(axis=1), "probability": probability}

    def predict_clusters(
        self, state: BottleneckState, data: BlockDataset, normalizes_rows: bool
    ) -> Mapping[str, object]:
        """Apply `assign_rows` to each block of `data`."""
        outputs = {"labels": RowOutput((), np.int64)}
        if self.beta:
            outputs["probability"] = RowOutput((len(state.table),))
        predict_block = partial(self._predict_block, state, normalizes_rows)
        return data.map_rows(predict_block, outputs, name="labels")

    def _predict_block(
        self, state: BottleneckState, normalizes_rows: bool, rows: RowBlock
    ) -> dict[str, np.ndarray]:
        return self.assign_rows(state, convert_to_counts(normalizes_rows, rows))

    def _take_step(
        self, blocks: BlockCollection[csr_array], seed: int, state: BottleneckState
    ) -> BottleneckState:
        """Reassign all rows in one pass, and then the features."""
        table, entropy = blocks.reduce(partial(self._summarize_block, state), name="assign")
        features = state.feature_probabilities
        if features is not None and self.beta is not None:
            features = compute_cluster_probabilities(table.T, (table @ features).T, self.beta)
        elif features is not None:
            count, rng = features.shape[1], make_generator(seed, "features")
            labels = sweep_columns(table, features.argmax(axis=1), count, self.prior, rng)
            features = np.eye(count)[labels]
        return self.make_state(table, features, entropy)

    def _summarize_block(
        self, state: BottleneckState, counts: csr_array
    ) -> tuple[np.ndarray, float]:
        """Return the table and the assignment entropy of the reassigned rows."""
        assignments = self.assign_rows(state, counts)
        if self.beta is None:
            return compute_cluster_table(counts, assignments["labels"], len(state.table)), 0.0
        probability = assignments["probability"]
        entropy = counts.sum(axis=1) @ entr(probability).sum(axis=1)
        return (counts.T @ probability).T, float(entropy)
