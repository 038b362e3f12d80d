"""The rounding noise of the input's dtype is no component, and a weak signal is one."""

import numpy as np
import pytest

import daskdep

RANK = 4


def make_deficient_view(kind, row_count=300, feature_count=RANK + 1):
    """Return float64 values of rank `RANK`, which float32 rounds to a higher rank."""
    rng = np.random.default_rng(0)
    sources = rng.laplace(size=(row_count, RANK))
    values = sources @ rng.normal(size=(RANK, feature_count))
    if kind == "proportions":
        return np.exp(values / 50) / np.exp(values / 50).sum(axis=1, keepdims=True)
    return values + {"kelvin": 280.0, "offsets": 1e4 * rng.normal(size=feature_count)}[kind]


def make_partner(view, feature_count=6):
    rng = np.random.default_rng(1)
    signal = (view - view.mean(0)) / view.std(0) @ rng.normal(size=(view.shape[1], feature_count))
    return signal / signal.std() + rng.normal(size=signal.shape)


@pytest.mark.parametrize("kind", ["kelvin", "offsets", "proportions"])
@pytest.mark.parametrize("options", [{}, {"scale": False}, {"ridge": 0.1}, {"n_pcs": 5}], ids=str)
def test_cca_has_the_components_of_the_exact_values(kind, options):
    view = make_deficient_view(kind)
    y, options = make_partner(view), options | {"n_permutations": 0}
    expected = daskdep.cca(view, y, **options)["correlation"]
    assert len(expected) == RANK
    actual = daskdep.cca(view.astype("f4"), y, **options)["correlation"]
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("solver", ["tall", "wide"])
def test_wide_view_keeps_its_rank(solver):
    view = make_deficient_view("kelvin", 40, 200)
    result = daskdep.cca(
        view.astype("f4"), make_partner(view), ridge=0, solver=solver, n_permutations=0
    )
    assert result["correlation"].size == RANK
    assert result["correlation"][0] < 0.999


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_ica_finds_no_source_in_rounding_noise(dtype):
    view = make_deficient_view("kelvin") - 275
    assert daskdep.ica(view.astype(dtype))["sources"].shape[1] == RANK


def test_probabilistic_cca_matches_the_exact_values():
    view = make_deficient_view("kelvin")
    y = make_partner(view)
    results = [
        daskdep.probabilistic_cca(own, y, n_components=2) for own in (view, view.astype("f4"))
    ]
    np.testing.assert_allclose(*(result["correlation"] for result in results), atol=1e-4)


@pytest.mark.parametrize(("offset", "difference"), [(0, 1e-4), (280, 1e-3), (1e7, 1)])
def test_weak_component_above_the_rounding_noise_is_kept(offset, difference):
    common, weak, noise = np.random.default_rng(0).normal(size=(3, 300))
    x = (offset + np.c_[common, common + difference * weak]).astype("f4")
    result = daskdep.cca(x, np.c_[weak + 0.1 * noise, common], n_permutations=0)
    assert result["correlation"].size == 2
    assert result["correlation"][1] > 0.8
