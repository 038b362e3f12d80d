import numpy as np
import pytest
from scipy import stats

from daskdep.stats.null_distributions import ShapeMoments, compute_spectral_tail


@pytest.mark.parametrize("degrees", [1, 3, 40])
def test_spectral_tail_of_equal_weights_is_chi_squared(degrees):
    expected = np.array([0.9, 0.3, 0.05, 1e-3, 1e-10, 1e-100])
    z_scores = (stats.chi2.isf(expected, degrees) - degrees) / np.sqrt(2 * degrees)
    tail = compute_spectral_tail(z_scores, np.full((len(expected), degrees), degrees**-0.5))
    np.testing.assert_allclose(np.log(tail), np.log(expected), rtol=0.015)


def test_shape_moments_match_scipy():
    values = np.random.default_rng(0).exponential(size=(200, 3))
    raw_moments = np.array([(values**power).mean(axis=0) for power in range(1, 5)])
    expected = values.var(axis=0), stats.skew(values), stats.kurtosis(values)
    np.testing.assert_allclose(ShapeMoments.from_raw_moments(raw_moments), expected)
