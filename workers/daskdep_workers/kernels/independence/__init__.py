"""Numerical kernels of the independence methods."""
