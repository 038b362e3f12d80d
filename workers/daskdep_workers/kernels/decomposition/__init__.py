"""Numerical kernels of the decomposition methods."""
