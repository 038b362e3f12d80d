"""Numerical kernels of the samplers of Bayesian CCA and local CCA."""
