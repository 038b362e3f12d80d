"""Canonical correlation analysis and related methods.

`cca`, `gcca`, `fuse` and `kernel_cca` take the same steps:

1. `_solver_selection` picks a solver (`_solver`, `_wide`, `_randomized`), which reads the data and
   keeps each fold's statistics in memory (`_folds`).
2. `_model` chooses the ridge by cross-validation, and solves `_eigenproblem` on all folds.
3. `_significance`, `_bootstrap` and `_shared_dimension` test the components.
4. `_scores` computes the scores, weights and loadings.
"""
