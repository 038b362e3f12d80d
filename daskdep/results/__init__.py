"""Operations on a result: transform, query, export, plot and the scikit-learn estimator."""
