"""Numerical kernels of the clustering methods."""
