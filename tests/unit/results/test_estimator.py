import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import daskdep
from tests.sample_table import X, Y


def test_grid_search_selects_ridge_and_predicts():
    estimator = daskdep.Estimator("cca", n_components=1, n_permutations=0)
    search = GridSearchCV(estimator, {"ridge": [0, 1000]}, cv=3).fit(X, Y)
    assert search.best_params_ == {"ridge": 0}
    assert search.best_score_ > 0.8
    assert search.predict(X).shape == Y.shape


def test_cloned_estimator_transforms_in_a_pipeline():
    estimator = daskdep.Estimator(daskdep.cca, n_components=1, n_permutations=0)
    labels = np.where(Y[:, 0] > 0, "a", "b")
    pipeline = make_pipeline(clone(estimator), LogisticRegression()).fit(X, labels)
    expected = LogisticRegression().fit(X, labels).score(X, labels)
    assert pipeline.score(X, labels) == pytest.approx(expected, abs=0.05)
