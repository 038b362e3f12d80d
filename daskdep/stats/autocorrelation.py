"""Bartlett's correction of a significance test for autocorrelation.

The variance of the correlation of two independent series is 1 + 2 Σ ρx(h) ρy(h) times that of
independent samples. The autocorrelation functions are scaled so that twice the sum is their dot
product.
"""

import numpy as np

MAX_LAG_FRACTION = 0.25
"""Of the length of the series."""


def compute_scaled_autocorrelations(components: np.ndarray) -> np.ndarray:
    """Return the scaled values by feature and lag, from components by features by samples."""
    from scipy.fft import irfft, next_fast_len, rfft

    length = components.shape[2]
    max_lag = max(int(length * MAX_LAG_FRACTION), 1)
    fft_length, power = next_fast_len(length + max_lag, real=True), np.zeros(1)
    for series in components:
        shifted = series - series[:, :1]  # Makes a constant series exactly 0.
        power = power + np.abs(rfft(shifted - shifted.mean(axis=1, keepdims=True), fft_length)) ** 2
    sums = irfft(power, fft_length)[:, : max_lag + 1]
    # The sum at lag h has n - h terms, and that lag enters the variance with weight 1 - h/n.
    taper = np.sqrt(1 - np.arange(1, max_lag + 1) / length)
    return np.sqrt(2) * sums[:, 1:] / np.where(sums[:, :1] > 0, sums[:, :1], 1) / taper
