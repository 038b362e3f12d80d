"""Numerical routines on in-memory arrays. No module here imports Dask or xarray."""
