"""Numerical kernels of the learning-metric methods."""
