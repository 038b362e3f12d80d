"""The steps of group factor analysis."""
