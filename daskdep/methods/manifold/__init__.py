"""Manifold unfolding and kernelized sorting."""
