import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import daskdep
from tests.helpers import assert_same_values, make_labeled_array, write_zarr
from tests.kernel_reference import compute_gram
from tests.unit.methods.independence.reference import (
    compute_biased_hsic,
    compute_joint_hsic,
    compute_median_gram,
    compute_unbiased_hsic,
    standardize_columns,
)


def make_quadratic_views(n_samples, seed=0, feature_counts=(3, 2)):
    rng, (x_count, y_count) = np.random.default_rng(seed), feature_counts
    x = rng.standard_normal((n_samples, x_count))
    return x, x[:, :y_count] ** 2 + rng.standard_normal((n_samples, y_count))


@pytest.mark.parametrize(
    "kernel", ["gaussian", "laplace", "linear", "polynomial", "distance", "delta"]
)
def test_statistics_match_formulas(kernel, configure):
    configure({"max-block-rows": 300})
    x, y = (view.round() for view in make_quadratic_views(550))
    result = daskdep.hsic(x, y, kernel=[kernel, "gaussian"], bandwidth=[1.5, 0.7], null="gamma")
    x_gram = compute_gram(kernel, standardize_columns(x), bandwidth=1.5)
    y_gram = compute_gram("gaussian", standardize_columns(y), bandwidth=0.7)
    biased = compute_biased_hsic(x_gram, y_gram)
    norm = np.sqrt(compute_biased_hsic(x_gram, x_gram) * compute_biased_hsic(y_gram, y_gram))
    assert result["statistic"] == pytest.approx(biased, rel=1e-9)
    assert result["unbiased"] == pytest.approx(compute_unbiased_hsic(x_gram, y_gram), rel=1e-8)
    assert result["normalised"] == pytest.approx(biased / norm, rel=1e-9)


def test_statistics_match_r_dhsic(shared_data):
    savings, mmreg, linnerud = (
        pd.read_csv(shared_data / name / f"{name}.csv").select_dtypes("number")
        for name in ("lifecyclesavings", "mmreg", "linnerud")
    )
    gene, lipid, diet = (
        pd.read_csv(shared_data / f"nutrimouse/{name}.csv") for name in ("gene", "lipid", "diet")
    )
    savings_views = savings[["pop15", "pop75"]], savings[["sr", "dpi", "ddpi"]]
    cases = {
        "lifecyclesavings_scaled_sigma1": savings_views,
        "lifecyclesavings_scaled_median": savings_views,
        "lifecyclesavings_pop15_vs_ddpi_median": (savings["pop15"], savings["ddpi"]),
        "lifecyclesavings_joint_sr_dpi_ddpi_median": (savings.sr, savings.dpi, savings.ddpi),
        "linnerud_scaled_median": (linnerud.iloc[:, :3], linnerud.iloc[:, 3:]),
        "mmreg_scaled_sigma1": (mmreg.iloc[:, :3], mmreg.iloc[:, 3:]),
        "mmreg_scaled_median": (mmreg.iloc[:, :3], mmreg.iloc[:, 3:]),
        "nutrimouse_gene_vs_lipid_median": (gene, lipid),
        "nutrimouse_lipid_vs_diet": (lipid, diet),
    }
    references = json.loads((shared_data / "hsic/dhsic_reference.json").read_text())
    for name, expected in references.items():
        result = daskdep.hsic(
            *cases[name],
            bandwidth=[sigma or "median" for sigma in expected["sigma"]],
            scale="scaled" in name,
            n_permutations=9999,
        )
        assert result["statistic"] == pytest.approx(expected["hsic_biased"], rel=1e-10), name
        if "permutation_p_B9999" in expected:
            assert result["p_value"] == pytest.approx(expected["permutation_p_B9999"], abs=0.02)


def test_joint_test_detects_dependence_of_pairwise_independent_views():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 600))
    z = np.sign(x * y) * rng.exponential(size=600)
    exact = daskdep.hsic(x, y, z)
    expected = compute_joint_hsic([compute_median_gram(view) for view in (x, y, z)])
    assert exact["statistic"] == pytest.approx(expected)
    assert exact["p_value"] < 1e-4
    assert daskdep.hsic(x, z)["p_value"] > 0.05
    approximate = daskdep.hsic({"a": x, "b": y, "c": z}, approximation="nystrom")
    assert approximate["statistic"] == pytest.approx(expected, rel=0.01)
    assert approximate["p_value"] < 1e-4


def test_result_is_invariant_to_units_and_offsets():
    x, y = make_quadratic_views(1500)
    expected = daskdep.hsic(x, y)
    result = daskdep.hsic(x * [1, 1, 1000] + [1e9, 0, 0], y * 1e-9)
    assert result["statistic"] == pytest.approx(float(expected["statistic"]), rel=1e-6)
    assert np.log(result["p_value"]) == pytest.approx(np.log(float(expected["p_value"])), rel=1e-5)


def test_bandwidth_is_invariant_to_row_order():
    classes = np.arange(20_000) // 5000
    x, labels = np.random.default_rng(0).standard_normal(20_000) + 10 * classes, classes.astype(str)
    order = np.random.default_rng(1).permutation(20_000)
    ordered, shuffled = daskdep.hsic(x, labels), daskdep.hsic(x[order], labels[order])
    assert ordered["x/bandwidth"] == pytest.approx(float(shuffled["x/bandwidth"]), rel=0.05)
    assert ordered.attrs["chosen"]["kernel"]["y"]["name"] == "delta"


def test_precomputed_kernel_is_aligned_by_label(small_blocks):
    x, y = make_quadratic_views(130)
    labels, order = np.arange(130) + 500, np.random.default_rng(0).permutation(130)
    y[7] = np.nan
    matrix = make_labeled_array(compute_gram("gaussian", x)[np.ix_(order, order)], labels[order])
    options = {"bandwidth": 1, "scale": False, "null": "gamma"}
    result = daskdep.hsic(
        make_labeled_array(y, labels)[5:], matrix, kernel=["auto", "precomputed"], **options
    )
    expected = daskdep.hsic(y[5:], x[5:], **options)
    assert result["statistic"] == pytest.approx(float(expected["statistic"]), rel=1e-10)
    assert result["p_value"] == pytest.approx(float(expected["p_value"]), rel=1e-6)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.eye(30)[:, :9], {"kernel": ["precomputed", "auto"]}, "square"),
        (np.tri(30), {"kernel": ["precomputed", "auto"]}, "symmetric"),
        (1 - np.eye(30), {"kernel": ["precomputed", "auto"]}, "similarities"),
        (np.arange(30), {"bandwidth": 1e9}, "x is constant"),
        (np.arange(30), {"bandwidth": 1e9, "approximation": "nystrom"}, "x is constant"),
        (np.arange(30), {"approximation": "exact", "n_landmarks": 5}, "n_landmarks=5"),
        (np.arange(3), {}, "at least 4 samples"),
        (da.arange(10**6), {"approximation": "exact"}, "limited to 500,000"),
    ],
)
def test_invalid_input_raises(x, options, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.hsic(x, np.arange(len(x)), **options)


@pytest.mark.parametrize("kernel", ["gaussian", "linear", "polynomial"])
def test_nystrom_error_is_within_tolerance(kernel):
    x, y = make_quadratic_views(3000)
    exact, approximate = (
        daskdep.hsic(x, y + x[:, :1], kernel=kernel, null="gamma", approximation=approximation)
        for approximation in ("exact", "nystrom")
    )
    for output in "statistic", "unbiased", "normalised":
        assert approximate[output] == pytest.approx(float(exact[output]), rel=0.01)


def test_approximation_error_is_estimated():
    x, y = make_quadratic_views(4000, feature_counts=(5, 5))
    exact, approximate = daskdep.hsic(x, y), daskdep.hsic(x, y, n_landmarks=12)
    error = float(exact["statistic"] - approximate["statistic"])
    assert approximate["approximation_error"] == pytest.approx(error, rel=0.4)
    assert "underestimates the statistic" in approximate.attrs["notes"][0]


@pytest.mark.parametrize("view_count", [2, 3])
def test_nystrom_is_invariant_to_chunks_and_matches_transform(view_count, tmp_path, configure):
    x, y = make_quadratic_views(700, feature_counts=(2, 1))
    views = {"a": x[:, :1], "b": y, "c": x[:, 1:]} if view_count == 3 else {"a": x, "b": y}
    expected = daskdep.hsic(views, n_landmarks=20)
    configure({"max-block-rows": 40})
    stored = {
        name: write_zarr(tmp_path / name, values, (100, values.shape[1]))
        for name, values in views.items()
    }
    assert_same_values(daskdep.hsic(stored, n_landmarks=20), expected, 1e-6)
    transformed = daskdep.transform(expected, **stored)
    assert transformed["statistic"] == pytest.approx(float(expected["statistic"]), rel=1e-8)


def test_fit_takes_two_passes_and_transform_one():
    row_counts = []

    def record_read(block):
        row_counts.append(len(block))
        return block

    x, y = make_quadratic_views(600_000, feature_counts=(1, 1))
    lazy = da.from_array(x, chunks=200_000).map_blocks(record_read, meta=x[:0])
    result = daskdep.hsic(lazy, y)
    assert sum(row_counts) == 2 * len(x)
    daskdep.transform(result, x=lazy, y=y)
    assert sum(row_counts) == 3 * len(x)


@pytest.mark.parametrize("approximation", ["exact", "nystrom"])
def test_transform_excludes_incomplete_samples(approximation, small_blocks):
    fitted = daskdep.hsic(*make_quadratic_views(100), approximation=approximation)
    x, y = make_quadratic_views(200, seed=1)
    expected = daskdep.transform(fitted, x=x[50:], y=y[50:])
    x[:50] = np.nan
    result = daskdep.transform(fitted, x=x, y=y)
    assert result["statistic"] == pytest.approx(float(expected["statistic"]))
    with pytest.raises(daskdep.InputError, match="all the views"):
        daskdep.transform(fitted, x=x)


def test_strong_dependence_in_many_rows_uses_few_landmarks():
    rng = np.random.default_rng(0)
    signal = 3 * rng.standard_normal((2500, 2)) @ rng.standard_normal((2, 20))
    x, y = map(standardize_columns, signal + rng.standard_normal((2, 2500, 20)))
    options = {"bandwidth": 5, "scale": False}
    # Repeating every row leaves the exact statistic unchanged.
    repeated = (np.tile(view, (20, 1)) for view in (x, y))
    result = daskdep.hsic(*repeated, approximation="nystrom", tol=0.004, **options)
    assert len(result["x/landmarks"]) in (64, 128, 256)
    expected = float(daskdep.hsic(x, y, **options)["statistic"])
    assert result["statistic"] == pytest.approx(expected, rel=0.004)
