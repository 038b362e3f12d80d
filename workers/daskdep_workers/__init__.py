"""Numerical kernels on blocks, and the patterns that run them on threads or a Dask cluster."""
