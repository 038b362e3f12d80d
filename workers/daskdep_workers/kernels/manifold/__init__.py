"""Numerical kernels of the manifold methods."""
