import dask.array as da
import pytest

import daskdep
from daskdep.methods.canonical._solver_selection import choose_solver
from daskdep_workers.context import Resources, use_context


def make_lazy_views(n_samples, feature_count):
    return [da.zeros((n_samples, feature_count), chunks=(500, 5000))] * 2


@pytest.mark.parametrize("resources", [Resources(1, 1, 2**29), Resources(64, 32, 2**40)])
@pytest.mark.parametrize(
    ("n_samples", "feature_count", "expected"),
    [
        (10**6, 100, "tall"),
        (20, 100, "tall"),
        (20, 101, "wide"),
        (500, 10**5, "wide"),
        (6000, 2500, "tall"),
        (6000, 2501, "randomised"),
        (60_000, 3000, "tall"),
        (70_000, 3001, "randomised"),
        (50_000, 20_000, "randomised"),
    ],
)
def test_auto_solver_depends_only_on_shapes(resources, n_samples, feature_count, expected):
    inputs = daskdep.cca.bind(*make_lazy_views(n_samples, feature_count)).open()
    with use_context(assumed_resources=resources):
        assert choose_solver(inputs, "auto") == expected


@pytest.mark.parametrize("method", [daskdep.cca, daskdep.gcca, daskdep.fuse])
@pytest.mark.parametrize("shape", [(6000, 2000), (2400, 20_000)], ids=["tall", "wide"])
def test_insufficient_memory_error_names_randomized_solver(method, shape):
    with (
        use_context(assumed_resources=Resources(1, 1, 2**29)),
        pytest.raises(daskdep.InputError, match='solver="randomised"'),
    ):
        method(*make_lazy_views(*shape))
