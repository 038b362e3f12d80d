"""Sources from the 18 densities of Bach and Jordan, their mixtures, and the Amari error."""

import json

import numpy as np
from scipy import signal, stats


def load_densities(data_directory):
    path = data_directory / "bach_jordan" / "densities.json"
    return list(json.loads(path.read_text()).values())


def _make_components(density):
    """Return a density's mixture weights and SciPy distributions."""
    family = density["family"]
    if family.endswith("mixture"):
        pairs = zip(density["means"], density["sds"], strict=True)
        if family == "gaussian_mixture":
            return density["weights"], [stats.norm(mean, sd) for mean, sd in pairs]
        return density["weights"], [stats.laplace(mean, sd / 2**0.5) for mean, sd in pairs]
    if family == "student_t":
        return [1], [stats.t(density["df"])]
    return [1], [{"laplace": stats.laplace, "uniform": stats.uniform}.get(family, stats.expon)()]


def _compute_mean_and_sd(weights, components):
    means = np.array([component.mean() for component in components])
    variances = np.array([component.var() for component in components])
    mean = np.dot(weights, means)
    return mean, np.dot(weights, variances + (means - mean) ** 2) ** 0.5


def draw_source(density, n_samples, rng):
    """Draw from `density`, standardized to mean 0 and variance 1."""
    weights, components = _make_components(density)
    pairs = zip(components, rng.multinomial(n_samples, weights), strict=True)
    values = [component.rvs(count, random_state=rng) for component, count in pairs]
    mean, sd = _compute_mean_and_sd(weights, components)
    return (rng.permutation(np.concatenate(values)) - mean) / sd


def compute_fisher_information(density):
    """For location, at unit variance. It is infinite for a discontinuous density."""
    if density["family"] in ("uniform", "exponential"):
        return np.inf
    weights, components = _make_components(density)
    sd, grid = _compute_mean_and_sd(weights, components)[1], np.linspace(-40, 40, 80_001)
    root = np.sqrt(np.dot(weights, [component.pdf(grid) for component in components]))
    return 4 * sd**2 * (np.diff(root) ** 2).sum() / (grid[1] - grid[0])


def draw_mixing_matrix(order, rng):
    """Draw a matrix with a condition number between 1 and 2."""
    left, _, right = np.linalg.svd(rng.standard_normal((order, order)))
    return left * rng.uniform(1, 2, order) @ right


def draw_mixture(densities, n_sources, n_samples, rng):
    """Return mixtures of sources with random densities, the mixing matrix, and those densities."""
    selected = [densities[index] for index in rng.integers(len(densities), size=n_sources)]
    mixing = draw_mixing_matrix(n_sources, rng)
    sources = np.column_stack([draw_source(density, n_samples, rng) for density in selected])
    return sources @ mixing.T, mixing, selected


def make_three_source_mixture(n_samples=2000, n_channels=3):
    """Return mixtures of a uniform, a Laplace and an exponential source, and the mixing matrix."""
    rng = np.random.default_rng(0)
    sources = np.column_stack(
        [rng.random(n_samples), rng.laplace(size=n_samples), rng.exponential(size=n_samples)]
    )
    mixing = draw_mixing_matrix(n_channels, rng)[:, :3]
    return sources / sources.std(axis=0) @ mixing.T, mixing


def add_outliers(x, count, rng, magnitude=5):
    """Add ±`magnitude` to one channel in each of `count` rows."""
    x, rows = x.copy(), rng.choice(len(x), count, replace=False)
    x[rows, rng.integers(x.shape[1], size=count)] += rng.choice([-magnitude, magnitude], count)
    return x


def draw_ar1_sources(coefficients, n_samples, rng):
    """Draw Gaussian AR(1) sources with unit variance."""
    sources = [
        signal.lfilter([(1 - phi**2) ** 0.5], [1, -phi], rng.standard_normal(n_samples))
        for phi in coefficients
    ]
    return np.column_stack(sources)


def compute_amari_error(unmixing, mixing):
    """Return a value from 0, if the product is a scaled permutation, to 1."""
    product, order = np.abs(np.asarray(unmixing) @ mixing), len(unmixing)
    total = (product / product.max(axis=0)).sum() + (product.T / product.max(axis=1)).sum()
    return (total - 2 * order) / (2 * order * (order - 1))


def compute_cramer_rao_bound(densities, n_samples):
    """Return the mean Amari error when entry (i, j) has the least variance, 1 / n(κ_i - 1/κ_j)."""
    information = np.array([compute_fisher_information(density) for density in densities])
    variances = 1 / (n_samples * (information[:, None] - 1 / information))
    return np.sqrt(2 / np.pi * variances[~np.eye(len(densities), dtype=bool)]).mean()


def find_period(source):
    """Return the lag of the largest autocovariance, within the range of heartbeats in the ECG."""
    return max(range(70, 260), key=lambda lag: source[lag:] @ source[:-lag])
