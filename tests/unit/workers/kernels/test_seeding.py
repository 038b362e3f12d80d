import numpy as np

from daskdep_workers.kernels.seeding import assign_folds, draw_row_uniforms

INDICES = np.arange(1003)


def test_folds_are_balanced():
    folds = assign_folds(INDICES, n=1003, n_folds=5, seed=0, contiguous=False)
    assert np.ptp(np.bincount(folds)) == 1
    assert np.ptp(np.bincount(folds[::5])) < 40
    assert (np.diff(assign_folds(INDICES, n=1003, n_folds=5, seed=0, contiguous=True)) >= 0).all()


def test_uniforms_depend_only_on_row_index():
    uniforms = draw_row_uniforms(INDICES, 0, "test")
    np.testing.assert_array_equal(uniforms[500:], draw_row_uniforms(INDICES[500:], 0, "test"))
    assert abs(uniforms.mean() - 0.5) < 0.03
