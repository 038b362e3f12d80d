import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskdep.methods.bayesian._statistics import compute_pattern_products
from daskdep.views import RowBlock
from daskdep_workers.patterns import add_summaries


@given(seed=st.integers(0, 1000), boundary=st.integers(1, 29))
def test_merged_pattern_products_equal_products_of_all_samples(seed, boundary):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((2, 30, 2))
    has_x, has_y = rng.random((2, 30)) < 0.7
    points = np.column_stack([np.ones(30), x * has_x[:, None], y * has_y[:, None]])
    x[~has_x] = y[~has_y] = np.nan
    rows = RowBlock(np.arange(30), {"x": x, "y": y})
    merged = add_summaries(
        compute_pattern_products(None, rows.take(slice(boundary))),
        compute_pattern_products(None, rows.take(slice(boundary, None))),
    )
    for views, mask in {(0, 1): has_x & has_y, (0,): has_x & ~has_y, (1,): ~has_x & has_y}.items():
        np.testing.assert_allclose(merged[views], points[mask].T @ points[mask], atol=1e-12)
