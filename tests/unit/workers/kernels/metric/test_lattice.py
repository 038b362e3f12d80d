import numpy as np
import pytest

from daskdep_workers.kernels.metric.lattice import Lattice
from tests.unit.methods.metric.reference import compute_lattice_distances


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
@pytest.mark.parametrize("shape", [(5, 4), (1, 6), (6, 1)])
def test_smoothing_applies_gaussian_neighborhood(shape, topology):
    values = np.random.default_rng(0).normal(size=(np.prod(shape), 3))
    neighborhood = np.exp(-0.5 * (compute_lattice_distances(shape, topology) / 1.3) ** 2)
    smoothed = Lattice(*shape, topology == "hexagonal").smooth_values(values, 1.3)
    np.testing.assert_allclose(smoothed, neighborhood @ values)
