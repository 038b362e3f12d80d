"""Clusters that are defined by what views share, or by side information."""
