"""Plots of results. A result gets every panel whose arrays it has."""
