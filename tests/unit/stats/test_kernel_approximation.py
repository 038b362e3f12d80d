import numpy as np
import pytest
from scipy.spatial.distance import pdist

from daskdep import InputError
from daskdep.stats.kernel_approximation import fit_nystrom, get_kernel_points, scan_and_fit_kernels
from daskdep.views import InputOptions, ViewSpec, open_views

X = np.random.default_rng(0).normal(5, [1, 10, 100], (90, 3))
LABELS = np.array(["a", "b", "c"])[np.arange(90) % 3]


def open_inputs(x=X, kind="target"):
    return open_views({ViewSpec("x"): x, ViewSpec("y", kind): LABELS}, InputOptions())


def test_default_kernel_is_gaussian_with_median_bandwidth():
    kernel = scan_and_fit_kernels(open_inputs())[1]["x"]
    assert kernel.name == "gaussian"
    assert kernel.bandwidth == pytest.approx(np.median(pdist(X / X.std(axis=0, ddof=1))))


def test_outlier_does_not_inflate_scale():
    x = X.copy()
    x[0, 0] = 1e6
    data, _ = scan_and_fit_kernels(open_inputs(x))
    np.testing.assert_allclose(data.views["x"].scale, [1, 10, 100], rtol=0.3)


@pytest.mark.parametrize("kind", ["target", "numbers"])
def test_nystrom_features_of_class_labels_are_exact(kind):
    data, kernels = scan_and_fit_kernels(open_inputs(kind=kind))
    points = get_kernel_points(data.load_rows(), "y", kernels["y"])
    features = fit_nystrom(data, "y", kernels["y"]).compute_features(points)
    np.testing.assert_array_equal(features @ features.T, LABELS[:, None] == LABELS)


def test_class_codes_require_delta_kernel():
    with pytest.raises(InputError, match='y holds class labels, which require kernel="delta"'):
        scan_and_fit_kernels(open_inputs(), "gaussian")
