"""Synthetic data with a known structure, and reference formulas, for the canonical methods."""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.signal

import daskdep


def make_factor_views(rng, n_samples, feature_counts, strengths=(1.0, 0.7), n_private=0):
    """Return views of shared factors, private factors and unit noise; then the shared factors."""
    shared = rng.standard_normal((n_samples, len(strengths)))
    views = []
    for feature_count in feature_counts:
        factors = np.hstack([shared * strengths, 2 * rng.standard_normal((n_samples, n_private))])
        loadings = rng.standard_normal((factors.shape[1], feature_count))
        views.append(factors @ loadings + rng.standard_normal((n_samples, feature_count)))
    return *views, shared


def make_ar1_series(rng, n_samples, feature_count, coefficient=0.9):
    """Return stationary AR(1) features of unit variance."""
    noise = rng.standard_normal((n_samples + 100, feature_count)) * np.sqrt(1 - coefficient**2)
    return scipy.signal.lfilter([1], [1, -coefficient], noise, axis=0)[100:]


def make_quadratic_views(rng, n_samples, feature_count=10):
    """Return views in which a direction of y is the square of one of x; then those directions."""
    x, y = rng.standard_normal((2, n_samples, feature_count))
    y[:, 0] = standardize_columns(x[:, 0] ** 2 + 0.5 * y[:, 0])
    x_rotation, y_rotation = (
        np.linalg.qr(rng.standard_normal((feature_count, feature_count)))[0] for _ in "xy"
    )
    return x @ x_rotation, y @ y_rotation, x_rotation[0], y_rotation[0]


def standardize_columns(values):
    return (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)


def solve_reference_gcca(views, ridge):
    """Return the eigenvalues of A w = λ B w (Klami 2008, 3.4 and 3.5), and each view's scores."""
    covariance = np.cov(np.hstack(views), rowvar=False)
    within = scipy.linalg.block_diag(*(np.cov(view, rowvar=False) for view in views))
    values, vectors = scipy.linalg.eigh(covariance - within, within + ridge * np.eye(len(within)))
    weights = np.split(vectors[:, ::-1], np.cumsum([view.shape[1] for view in views])[:-1])
    centered = (view - view.mean(axis=0) for view in views)
    return values[::-1], list(map(np.matmul, centered, weights))


def correlate_columns(first, second):
    """Return the correlation of each column of `first` with the same column of `second`."""
    first, second = (
        standardize_columns(np.asarray(array).reshape(len(array), -1)) for array in (first, second)
    )
    return (first * second).sum(axis=0) / (len(first) - 1)


def compute_abs_correlation(first, second):
    return np.abs(correlate_columns(first, second))


def compute_abs_cosine(weights, unit_vector):
    """Compare the first component's weights with `unit_vector`."""
    first = np.asarray(weights)[:, 0]
    return abs(first @ unit_vector) / np.linalg.norm(first)


def compute_mfeat_accuracies(data_directory):
    """Return the accuracy of LDA on ten fused dimensions, and on ten principal components."""
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.model_selection import cross_val_score

    views = dict(np.load(data_directory / "mfeat" / "mfeat.npz"))
    digits = views.pop("digit")
    fused = daskdep.fuse(views, n_components=10, residuals=False)["fused"].values
    principal = PCA(10).fit_transform(standardize_columns(np.hstack(list(views.values()))))
    classifier = LinearDiscriminantAnalysis()
    return [cross_val_score(classifier, scores, digits).mean() for scores in (fused, principal)]


def project_onto_l1_bound(target, bound):
    """Return the soft-thresholded unit vector whose L1 norm is at most `bound`, by root finding."""

    def apply_threshold(threshold):
        vector = np.sign(target) * np.maximum(np.abs(target) - threshold, 0)
        return vector / np.linalg.norm(vector)

    def compute_excess(threshold):
        return np.abs(apply_threshold(threshold)).sum() - bound

    if compute_excess(0) <= 0:
        return apply_threshold(0)
    return apply_threshold(scipy.optimize.brentq(compute_excess, 0, np.sort(np.abs(target))[-2]))
