import dask.array as da
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier

import daskdep


def compute_abs_correlation(first, second):
    return abs(np.corrcoef(first, second)[0, 1])


def make_reference_kernel_pca(result):
    gamma = 0.5 / float(result["x/bandwidth"]) ** 2
    return KernelPCA(len(result["eigenvalue"]), kernel="rbf", gamma=gamma)


def assert_equal_up_to_sign(actual, expected, tolerance):
    actual = np.asarray(actual)
    signs = np.sign((actual * expected).sum(axis=0))
    np.testing.assert_allclose(actual * signs, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("n_landmarks", "tolerance"), [(None, 1e-8), (250, 1e-3)])
def test_unsupervised_features_equal_kernel_pca(n_landmarks, tolerance):
    x, new_x = np.random.default_rng(0).standard_normal((2, 500, 4)) * [3, 2, 1.5, 1]
    result = daskdep.extract_features(x, n_components=4, scale=False, n_landmarks=n_landmarks)
    assert result["embedding"].shape == (500, 4)
    reference = make_reference_kernel_pca(result).fit(x)
    assert_equal_up_to_sign(result["embedding"], reference.transform(x), tolerance)
    np.testing.assert_allclose(result["eigenvalue"], reference.eigenvalues_, rtol=tolerance)
    transformed = daskdep.transform(result, x=new_x)["embedding"]
    assert_equal_up_to_sign(transformed, reference.transform(new_x), 10 * tolerance)


def test_n_components_is_capped_at_rank():
    x = np.random.default_rng(0).standard_normal((200, 2))
    result = daskdep.extract_features(x, kernel="linear", n_components=5)
    assert result["embedding"].shape == (200, 2)
    assert "n_components=5 is capped at 2" in result.attrs["notes"][0]


def test_linear_kernel_with_classes_equals_lda():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 400, p=[0.6, 0.3, 0.1])
    x = (rng.standard_normal((400, 5)) + rng.standard_normal((3, 5))[y]) @ rng.random((5, 5))
    result = daskdep.extract_features(x, y, kernel="linear", ridge=0)
    expected = LinearDiscriminantAnalysis().fit_transform(x, y)
    assert_equal_up_to_sign(result["embedding"], expected / expected.std(axis=0, ddof=1), 1e-6)


def test_discriminants_generalize_to_new_samples():
    x, new_x = np.random.default_rng(0).standard_normal((2, 500, 5))
    y, new_y = (points[:, 0] * points[:, 1] > 0 for points in (x, new_x))
    result = daskdep.extract_features(x, y)
    classifier = KNeighborsClassifier().fit(result["embedding"], y)
    assert classifier.score(daskdep.transform(result, x=new_x)["embedding"], new_y) > 0.87


def test_feature_correlates_with_numeric_target():
    x = np.random.default_rng(0).standard_normal((400, 4))
    feature = daskdep.extract_features(x, x[:, 2] ** 2)["embedding"][:, 0]
    assert compute_abs_correlation(feature, np.minimum(x[:, 2] ** 2, 2.5)) > 0.9


def test_lagged_features_equal_kernel_pca_of_windows_across_blocks(small_blocks):
    rng, lags, phase = np.random.default_rng(0), 50, np.arange(300) / 4
    x = np.sin(phase)[:, None] + rng.standard_normal((300, 2))
    padded = np.vstack([np.tile(x[0], (lags, 1)), x])
    windows = np.array([padded[start : start + lags + 1].ravel() for start in range(300)])
    result = daskdep.extract_features(da.from_array(x, chunks=(40, 2)), lags=lags, scale=False)
    embedding = result["embedding"].to_numpy()
    expected = make_reference_kernel_pca(result).fit_transform(windows)
    assert_equal_up_to_sign(embedding, expected, 1e-7)
    sinusoids = np.column_stack([np.sin(phase), np.cos(phase)])
    assert subspace_angles(sinusoids[lags:], embedding[lags:]).max() < 0.25


@pytest.mark.parametrize("kind", ["linear", "quadratic", "batch", "radius"])
def test_features_are_independent_of_nuisance(kind):
    rng = np.random.default_rng(1)
    signal, nuisance = rng.uniform(-1, 1, (2, 500))
    axes, noise = np.linalg.qr(rng.standard_normal((6, 6)))[0], rng.standard_normal((500, 6))
    if kind == "batch":
        nuisance = nuisance > 0
    effect = np.column_stack([nuisance, nuisance**2 * (kind == "quadratic")])
    x = np.column_stack([signal, 4 * effect]) @ axes[:3] + 0.1 * noise
    if kind == "radius":
        x = (2 + nuisance)[:, None] * np.column_stack([np.cos(signal), np.sin(signal)])
    result = daskdep.extract_features(x, nuisance=nuisance, n_components=1)
    feature = result["embedding"].to_numpy()[:, 0]
    assert compute_abs_correlation(feature, signal) > 0.9
    assert compute_abs_correlation(feature, nuisance) < 0.1
    assert kind == "radius" or daskdep.hsic(feature, nuisance)["p_value"] > 0.05
    transformed = daskdep.transform(result, x=x)["embedding"][:, 0]
    np.testing.assert_allclose(transformed, feature, atol=1e-8)


def test_supervised_feature_is_uncorrelated_with_nuisance():
    x = np.random.default_rng(0).standard_normal((400, 3))
    result = daskdep.extract_features(x, x[:, 0] + x[:, 1] > 0, nuisance=x[:, 1])
    assert compute_abs_correlation(result["embedding"][:, 0], x[:, 0]) > 0.9
    assert compute_abs_correlation(result["embedding"][:, 0], x[:, 1]) < 0.1


def test_invalid_parameters_raise_input_error():
    x = np.random.default_rng(0).standard_normal((50, 2))
    with pytest.raises(daskdep.InputError, match="needs y"):
        daskdep.extract_features(x, ridge=1)
    with pytest.raises(daskdep.InputError, match="lags=50"):
        daskdep.extract_features(x, lags=50)
    with pytest.raises(daskdep.InputError, match="depends on the nuisance"):
        daskdep.extract_features(x, nuisance=x, kernel="linear")


def test_ridge_is_validated_on_whole_groups():
    rng, donors = np.random.default_rng(0), np.arange(300) % 30
    donor_x, new_x = rng.standard_normal((30, 3)), rng.standard_normal((500, 3))
    x, y = rng.normal(donor_x[donors], 0.05), rng.normal(donor_x[:, 0])[donors]
    correlations = []
    for groups in None, donors:
        result = daskdep.extract_features(x, y, groups=groups, n_components=1)
        feature = daskdep.transform(result, x=new_x)["embedding"][:, 0]
        correlations.append(abs(np.corrcoef(feature, new_x[:, 0])[0, 1]))
    assert correlations[0] < 0.5 < 0.7 < correlations[1]


@pytest.mark.parametrize("groups", [None, np.arange(300) % 10])
def test_covariates_are_removed_from_target(groups):
    x = np.random.default_rng(1).standard_normal((300, 3))
    y, parameters = x @ [3.0, 1, 0], {"kernel": "linear", "groups": groups}
    feature = daskdep.extract_features(x, y, covariates=x[:, 0], **parameters)["embedding"][:, 0]
    assert abs(np.corrcoef(feature, x[:, 1])[0, 1]) > 0.99
    with pytest.raises(daskdep.InputError, match="covariates determine y"):
        daskdep.extract_features(x, y, covariates=y, **parameters)


@pytest.mark.parametrize("name", ["groups", "covariates"])
def test_design_without_target_raises(name):
    with pytest.raises(daskdep.InputError, match=f"{name} apply to discriminant analysis"):
        daskdep.extract_features(np.arange(20.0), **{name: np.arange(20) % 4})
