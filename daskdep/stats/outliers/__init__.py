"""Multivariate outlier detection. The rule for all inputs is in `daskdep.views.outliers`."""
