import numpy as np
import scipy.stats

from daskdep.stats.wilks import compute_wilks_p_values, has_light_tails


def test_single_features_give_pearson_p_value():
    expected = scipy.stats.pearsonr(*np.random.default_rng(0).standard_normal((2, 30)))
    p_values = compute_wilks_p_values(np.array([abs(expected.statistic)]), 30, 1, 1)
    np.testing.assert_allclose(p_values, expected.pvalue)


def test_wilks_null_requires_one_light_tailed_view():
    gaussian = np.random.default_rng(0).standard_normal((2, 200, 1))
    heavy = scipy.stats.zscore(np.exp(2 * gaussian), axis=1)
    assert has_light_tails([gaussian[0], heavy[1]])
    assert not has_light_tails(heavy)
