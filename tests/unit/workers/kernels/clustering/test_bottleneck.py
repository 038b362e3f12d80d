import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import gammaln

from daskdep_workers.kernels.clustering.bottleneck import sweep_rows
from tests.unit.methods.clustering.datasets import make_checkerboard
from tests.unit.methods.clustering.reference import compute_information


def compute_literal_criterion(table, prior):
    if not prior:
        return compute_information(table)
    return gammaln(table + prior).sum() - gammaln((table + prior).sum(axis=1)).sum()


@pytest.mark.parametrize("prior", [0, 0.3])
@pytest.mark.parametrize("scale", [1, 0.037, 1000])
def test_sweep_matches_literal_algorithm(prior, scale):
    rng = np.random.default_rng(0)
    x = scale * make_checkerboard(rng, 60, 15)[0] * rng.uniform(0.5, 2, (60, 15))
    labels, order = np.arange(60) % 5, rng.permutation(60)
    actual = sweep_rows(csr_array(x), labels, 5, prior, order)
    for row in order:
        if (labels == labels[row]).sum() > 1 and x[row].any():
            moves = [np.where(np.arange(60) == row, cluster, labels) for cluster in range(5)]
            scores = [compute_literal_criterion(np.eye(5)[move].T @ x, prior) for move in moves]
            labels = moves[np.argmax(scores)]
    np.testing.assert_array_equal(actual, labels)
