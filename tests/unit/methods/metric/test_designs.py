"""The held-out gain, for groups and covariates."""

import numpy as np
import pytest

import daskdep
from tests.unit.methods.metric.reference import make_xor_data

PARAMETERS = {
    "learning_metric": {"n_kernels": 12, "path": "local"},
    "sammon": {"n_kernels": 12, "path": "local", "n_restarts": 1, "max_iter": 2},
    "som": {"n_kernels": 12, "path": "local", "shape": (2, 2)},
    "discriminative_clustering": {"n_clusters": 6, "mixture_variance": None, "n_restarts": 1},
    "informative_components": {"n_kernels": 12, "max_iter": 2},
}


def is_uninformative(result):
    return any("no better than" in note for note in result.attrs["notes"])


@pytest.mark.parametrize("name", PARAMETERS)
def test_classes_of_donors_are_validated_on_other_donors(name):
    rng, donors = np.random.default_rng(0), np.arange(120) % 12
    x, y = rng.normal(5 * rng.standard_normal((12, 4))[donors]), donors % 2
    method = getattr(daskdep, name)
    assert not is_uninformative(method(x, y, **PARAMETERS[name]))
    result = method(x, y, groups=donors, **PARAMETERS[name])
    assert is_uninformative(result)
    assert daskdep.transform(result, x=x[:5]).attrs["n_samples"] == 5


@pytest.mark.parametrize("name", ["learning_metric", "discriminative_clustering"])
def test_confounder_is_the_baseline_of_the_gain(name):
    rng = np.random.default_rng(1)
    covariate = rng.standard_normal(150)
    x, y = rng.normal(covariate[:, None], 0.5, (150, 2)), rng.normal(covariate, 0.3) > 0
    method = getattr(daskdep, name)
    assert not is_uninformative(method(x, y, **PARAMETERS[name]))
    notes = method(x, y, covariates=covariate, **PARAMETERS[name]).attrs["notes"]
    assert any("no better than the covariates" in note for note in notes)


def test_irrelevant_groups_and_covariates_keep_the_gain():
    rng = np.random.default_rng(2)
    x, y = make_xor_data(rng, 200, 2)
    keywords = {"groups": np.arange(200) % 8, "covariates": rng.choice(list("abc"), 200)}
    result = daskdep.learning_metric(x, y, **keywords, **PARAMETERS["learning_metric"])
    assert result["heldout_information"] > 0.35
    assert result["y/probability"]["class"].values.tolist() == [0, 1]


def test_groups_that_equal_the_classes_give_no_gain():
    y = np.arange(40) % 2
    x = np.random.default_rng(3).normal(3 * y)
    assert is_uninformative(daskdep.learning_metric(x, y, groups=y, n_kernels=2))


@pytest.mark.parametrize("name", ["sammon", "som"])
def test_groups_without_y_raise(name):
    with pytest.raises(daskdep.InputError, match="needs y"):
        getattr(daskdep, name)(np.arange(20.0), groups=np.arange(20) % 4)
