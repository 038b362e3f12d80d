import numpy as np
import pytest

from daskdep.contract.examples import make_correlated_views


@pytest.fixture
def views():
    """Two views of 120 samples, with 5 and 4 features."""
    return make_correlated_views(np.random.default_rng(0), 120)


@pytest.fixture
def x(views):
    return views[0]


@pytest.fixture
def y(views):
    return views[1]
