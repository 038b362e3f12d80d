"""`cca` compared with R and with its formulas."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import daskdep
from daskdep.contract.examples import make_correlated_views
from daskdep_workers.kernels.seeding import assign_folds
from tests.unit.methods.canonical.synthetic import correlate_columns


def compute_reference_weights(x, y, ridge, k):
    """Solve the generalized eigenproblem of Klami (2008), 3.4 and 3.5, with a ridge on B."""
    feature_count, covariance = x.shape[1], np.cov(np.hstack([x, y]).T)
    within = scipy.linalg.block_diag(
        covariance[:feature_count, :feature_count], covariance[feature_count:, feature_count:]
    )
    penalty = np.diag(np.repeat(ridge, [feature_count, y.shape[1]]))
    vectors = scipy.linalg.eigh(covariance - within, within + penalty)[1][:, ::-1][:, :k]
    return [
        view_weights / (values @ view_weights).std(axis=0, ddof=1)
        for values, view_weights in ((x, vectors[:feature_count]), (y, vectors[feature_count:]))
    ]


def load_reference(shared_data, name):
    return json.loads((shared_data / name / "reference.json").read_text())


@pytest.mark.parametrize("name", ["lifecyclesavings", "linnerud", "mmreg"])
def test_correlations_and_wilks_match_r_cancor(shared_data, name):
    reference = load_reference(shared_data, name)
    x, y = (f"{shared_data}/{name}/{name}.csv/{','.join(reference[view])}" for view in "xy")
    result = daskdep.cca(x, y, ridge=0)
    np.testing.assert_allclose(result["correlation"], reference["cor"], rtol=0, atol=1e-10)
    np.testing.assert_allclose(result["p_value"], reference["Wilks"]["p.value"], rtol=0, atol=1e-10)
    unit_variance = np.abs(reference["xcoef"]) * np.sqrt(reference["n"] - 1)
    np.testing.assert_allclose(abs(result["x/weights"]), unit_variance, rtol=1e-9)


def test_mfeat_matches_r_cancor(shared_data):
    views = np.load(shared_data / "mfeat/mfeat.npz")
    options = {"ridge": 0, "time_series": False}  # The rows are sorted by class.
    for pair, expected in load_reference(shared_data, "mfeat").items():
        result = daskdep.cca(
            *(views[name] for name in pair.split("_")), n_components=len(expected), **options
        )
        np.testing.assert_allclose(result["correlation"], expected, rtol=0, atol=1e-10)
    assert (
        daskdep.cca(views["fac"], views["pix"], n_components=216, **options).sizes["component"]
        == 213
    )


def test_unseen_samples_match_r_rcc(shared_data):
    directory, reference = shared_data / "breast_tcga", load_reference(shared_data, "breast_tcga")
    train = directory / "train_mrna.csv.gz", directory / "train_mirna.csv.gz"
    result = daskdep.cca(*train, ridge=1, scale=False, n_components=5)
    test = daskdep.transform(
        result, x=directory / "test_mrna.csv.gz", y=directory / "test_mirna.csv.gz"
    )
    np.testing.assert_allclose(result["singular_value"], reference["rcc_1_1"][:5], atol=1e-10)
    actual = correlate_columns(test["x/scores"].values, test["y/scores"].values)
    np.testing.assert_allclose(actual, reference["rcc_1_1_test_cor"], atol=1e-10)


@pytest.mark.parametrize(("n_samples", "ridge"), [(200, [0, 0]), (200, [0.5, 2]), (12, [0.5, 2])])
@pytest.mark.parametrize("scale", [True, False])
def test_outputs_match_formulas(n_samples, ridge, scale):
    x, y = make_correlated_views(np.random.default_rng(0), n_samples, (15, 4))
    result = daskdep.cca(x, y, ridge=ridge, scale=scale, n_components=3)
    scaled = [
        (values - values.mean(axis=0)) / (values.std(axis=0, ddof=1) if scale else 1)
        for values in (x, y)
    ]
    weights = compute_reference_weights(*scaled, ridge, 3)
    for name, raw, view, view_weights in zip("xy", (x, y), scaled, weights, strict=True):
        scores, group = result[f"{name}/scores"].values, result[name]
        np.testing.assert_allclose(abs(scores), abs(view @ view_weights), atol=1e-8)
        np.testing.assert_allclose(
            (raw - raw.mean(axis=0)) @ group["weights"].values, scores, atol=1e-9
        )
        np.testing.assert_allclose(
            group["loadings"], np.corrcoef(raw.T, scores.T)[:-3, -3:], atol=1e-9
        )
        explained = ((view.T @ scores) ** 2).sum(axis=0) / (n_samples - 1) / (view**2).sum()
        np.testing.assert_allclose(group["variance_explained"], explained)
    actual = correlate_columns(result["x/scores"].values, result["y/scores"].values)
    np.testing.assert_allclose(result["correlation"], actual)
    loadings = result["x/loadings"].values
    assert (loadings.max(axis=0) == abs(loadings).max(axis=0)).all()
    assert result["p_value"][0].notnull()
    design = np.c_[np.ones(n_samples), result["x/scores"]]
    fitted = design @ np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(daskdep.predict(result, x=x)["y/predicted"], fitted, atol=1e-8)


@pytest.mark.parametrize("time_series", [False, True])
def test_heldout_correlation_equals_refitting_each_fold(time_series):
    x, y = make_correlated_views(np.random.default_rng(1), 83)
    folds = assign_folds(np.arange(83), n=83, n_folds=5, seed=0, contiguous=time_series)
    x_values, y_values = np.empty((2, 83, 2))
    for fold in range(5):
        train, test = folds != fold, folds == fold
        x_weights, y_weights = compute_reference_weights(x[train], y[train], [0.3, 0.3], 2)
        x_values[test], y_values[test] = (
            (x[test] - x[train].mean(0)) @ x_weights,
            (y[test] - y[train].mean(0)) @ y_weights,
        )
    expected = (x_values * y_values).sum(0) / np.sqrt(
        (x_values * x_values).sum(0) * (y_values * y_values).sum(0)
    )
    result = daskdep.cca(x, y, ridge=0.3, scale=False, n_components=2, time_series=time_series)
    np.testing.assert_allclose(result["heldout_correlation"], expected, atol=1e-7)


def make_one_factor_views(rng, n_samples, feature_count):
    factor = rng.standard_normal((n_samples, 1))
    return [0.5 * factor + rng.standard_normal((n_samples, feature_count)) for _ in range(2)]


def test_auto_ridge_is_zero_for_many_rows_and_helps_for_few():
    x, y = make_one_factor_views(np.random.default_rng(0), 2000, 20)
    assert daskdep.cca(x[:400], y[:400]).attrs["chosen"]["ridge"] == [0, 0]
    fits = [daskdep.cca(x[:70], y[:70], n_components=1, ridge=ridge) for ridge in ("auto", 0)]
    tests = [daskdep.transform(fit, x=x[70:], y=y[70:]) for fit in fits]
    auto, unregularized = (
        correlate_columns(test["x/scores"].values, test["y/scores"].values)[0] for test in tests
    )
    assert fits[0]["x/ridge"] > 0
    assert auto > unregularized + 0.1
    assert abs(fits[0]["heldout_correlation"][0] - auto) < 0.15


def test_auto_ridge_stays_zero_for_signal_in_low_variance_directions():
    rng = np.random.default_rng(0)
    signal, (x_values, y_values) = rng.standard_normal((60, 1)), rng.standard_normal((2, 60, 4))
    x, y = (
        np.c_[values, values[:, :1] + 0.01 * (signal + 0.1 * rng.standard_normal((60, 1)))]
        for values in (x_values, y_values)
    )
    result = daskdep.cca(x, y)
    assert result.attrs["chosen"]["ridge"] == [0, 0]
    assert result["heldout_correlation"][0] > 0.95


@pytest.mark.parametrize(
    ("feature_counts", "ridge"), [((15, 15), 0), ((40, 3), [0, 1]), ((3, 29), [1, 0])]
)
def test_degenerate_zero_ridge_raises_input_error(feature_counts, ridge):
    x, y = make_correlated_views(np.random.default_rng(0), 30, feature_counts)
    with pytest.raises(daskdep.InputError, match="would be 1"):
        daskdep.cca(x, y, ridge=ridge)


def test_predictions_preserve_units_constants_and_labels():
    x, y = make_correlated_views(np.random.default_rng(0))
    table = pd.DataFrame(y * 1000 + 5, columns=list("abcd")).assign(constant=7.0, missing=np.nan)
    predicted = daskdep.predict(daskdep.cca(x, table), x=x)["y/predicted"].to_pandas()
    design = np.c_[np.ones(len(x)), x]
    np.testing.assert_allclose(
        predicted[list("abcd")], design @ np.linalg.lstsq(design, y * 1000 + 5)[0]
    )
    assert (predicted["constant"] == 7).all()
    assert predicted["missing"].isna().all()
