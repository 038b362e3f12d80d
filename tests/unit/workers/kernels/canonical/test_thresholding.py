import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskdep_workers.kernels.canonical.thresholding import SparsityConstraint
from tests.unit.methods.canonical.synthetic import project_onto_l1_bound


def project_vector(target, bound):
    constraint = SparsityConstraint(np.array([bound]), is_count=False, nonnegative=False)
    return constraint.project(target[:, None])[:, 0]


@given(st.integers(0, 1000), st.floats(1.01, 6))
def test_soft_thresholding_matches_root_finding(seed, bound):
    target = np.random.default_rng(seed).standard_normal(30)
    expected = project_onto_l1_bound(target, bound)
    np.testing.assert_allclose(project_vector(target, bound), expected, atol=1e-8)


@pytest.mark.parametrize("bound", [1, 1.2, 1.5])
def test_tied_entries_satisfy_l1_bound(bound):
    vector = project_vector(np.array([2.0, -2, 2, 1]), bound)
    assert np.abs(vector).sum() <= bound + 1e-9
    assert np.linalg.norm(vector) == pytest.approx(1)
