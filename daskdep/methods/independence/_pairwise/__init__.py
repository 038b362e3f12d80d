"""Dependence between single features (thesis 3.1)."""
