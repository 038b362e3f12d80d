"""Numerical kernels of the canonical methods."""
