"""Ten alternatives to independence, most of them from Chatterjee (2021), with 200 samples."""

import numpy as np

N_SAMPLES = 200


def make_regression(function, noise_scale):
    def make_views(rng):
        x = rng.uniform(-1, 1, (N_SAMPLES, 1))
        return x, function(x) + noise_scale * rng.standard_normal(x.shape)

    return make_views


def make_circle(rng):
    angles = rng.uniform(0, 2 * np.pi, (N_SAMPLES, 1))
    x_noise, y_noise = 0.33 * rng.standard_normal((2, N_SAMPLES, 1))
    return np.cos(angles) + x_noise, np.sin(angles) + y_noise


def make_heteroscedastic(rng):
    x, noise = rng.standard_normal((2, N_SAMPLES, 1))
    return x, noise * np.exp(0.25 * x)


def make_interaction(rng):
    x = rng.standard_normal((N_SAMPLES, 3))
    return x, x[:, :1] * x[:, 1:2] + 1.7 * rng.standard_normal((N_SAMPLES, 1))


def make_diffuse_linear(rng):
    x, noise = rng.standard_normal((2, N_SAMPLES, 10))
    return x, 0.15 * x + noise


def make_sparse_square(rng):
    x = rng.standard_normal((N_SAMPLES, 50))
    return x, x[:, :1] ** 2 + 2 * rng.standard_normal((N_SAMPLES, 1))


ALTERNATIVES = {
    "linear": make_regression(lambda x: x, 2.5),
    "step": make_regression(lambda x: np.array([-3, 2, -4, -3])[(2 * x + 2).astype(int)], 7),
    "w_shape": make_regression(lambda x: np.abs(np.abs(x) - 0.5), 0.4),
    "quadratic": make_regression(np.square, 1),
    "sine_8_periods": make_regression(lambda x: np.sin(8 * np.pi * x), 1.2),
    "circle": make_circle,
    "heteroscedastic": make_heteroscedastic,
    "interaction": make_interaction,
    "linear_in_10": make_diffuse_linear,
    "square_in_1_of_50": make_sparse_square,
}
