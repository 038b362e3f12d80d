import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from daskdep_workers.kernels.metric.stress import SammonStress
from tests.unit.methods.metric.reference import compute_numerical_gradient


def test_stress_and_gradient_match_formula():
    rng = np.random.default_rng(0)
    distances, point = pdist(rng.normal(size=(12, 5))), rng.normal(size=36)
    loss = SammonStress.from_distances(squareform(distances)).compute_loss
    errors = distances - pdist(point.reshape(3, 12).T)
    assert loss(point)[0] == pytest.approx((errors**2 / distances).sum() / distances.sum())
    np.testing.assert_allclose(loss(point)[1], compute_numerical_gradient(loss, point), atol=1e-8)
