import numpy as np

from daskdep_workers.kernels.metric.fisher import compute_fisher_diagonals, sum_fisher_information
from tests.unit.methods.metric import reference


def test_fisher_information_is_hessian_of_kl_divergence():
    mixture = reference.make_random_mixture(np.random.default_rng(0))
    x, step = np.random.default_rng(1).normal(size=4), 1e-4

    def compute_kl(dx):
        p, q = (reference.compute_class_probabilities(mixture, point) for point in (x, x + dx))
        return p @ np.log(p / q)

    def compute_second_difference(u, v):
        return compute_kl(u + v) - compute_kl(u - v) - compute_kl(v - u) + compute_kl(-u - v)

    axes = step * np.eye(4)
    hessian = np.array([[compute_second_difference(u, v) for u in axes] for v in axes])
    hessian /= 4 * step**2
    logits, (coefficients, _, proportions) = mixture.compute_logits(x[None]), mixture
    actual = coefficients.T @ sum_fisher_information(logits, proportions) @ coefficients
    np.testing.assert_allclose(actual, hessian, atol=1e-6)
    diagonal = compute_fisher_diagonals(logits, proportions, coefficients)[0]
    np.testing.assert_allclose(diagonal, hessian.diagonal(), atol=1e-6)
