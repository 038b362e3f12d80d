import numpy as np

from daskdep_workers.kernels.metric.shortest_paths import compute_all_shortest_paths
from tests.unit.methods.metric import reference


def test_blocked_floyd_warshall_matches_unblocked():
    lengths = np.random.default_rng(0).random((75, 75)) ** 4
    lengths = (lengths + lengths.T) * (1 - np.eye(75))
    expected = reference.compute_shortest_paths(lengths)
    np.testing.assert_allclose(compute_all_shortest_paths(lengths), expected, rtol=1e-12)
