"""Probabilistic, Bayesian and local CCA (Klami 2008, sections 5.3 and 5.4)."""
