"""Recovery of known sources by `ica`, its output conventions and its validation."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from scipy.io import wavfile

import daskdep
from daskdep.methods.decomposition._ica.hsic_rotation import (
    evaluate_hsic_in_memory,
    make_instantaneous_feature_map,
)
from daskdep_workers.kernels.decomposition.windows import LagWindows
from daskdep_workers.kernels.gram import Kernel
from tests.helpers import assert_same_values, run_cli, write_zarr
from tests.unit.methods.decomposition.mixtures import (
    add_outliers,
    compute_amari_error,
    draw_ar1_sources,
    draw_mixing_matrix,
    find_period,
    make_three_source_mixture,
)

BLOCKWISE_ROW_COUNT = 66_000
"""More than the largest subsample, so that `ica` makes passes over the blocks."""


def compute_ica_error(x, mixing, **parameters):
    return compute_amari_error(daskdep.ica(x, **parameters)["x/unmixing"], mixing)


def has_note(result, text):
    return any(text in note for note in result.attrs["notes"])


def compute_worst_recovery(sources, estimates):
    """Return the smallest, over `sources`, of the best absolute correlation with an estimate."""
    count = sources.shape[1]
    return np.abs(np.corrcoef(sources.T, estimates.T)[:count, count:]).max(axis=1).min()


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
def test_unrefined_sources_are_white_and_minimize_hsic(kernel):
    x, mixing = make_three_source_mixture()
    result = daskdep.ica(x, kernel=kernel, refine=False, tol=0.01)
    sources = result["sources"].to_numpy()
    np.testing.assert_allclose(np.cov(sources.T), np.eye(3), atol=1e-10)
    maps = [make_instantaneous_feature_map(Kernel(kernel, result.attrs["chosen"]["bandwidth"]))]
    windows = LagWindows.from_array(sources[:, None])
    model = evaluate_hsic_in_memory(maps, windows, np.eye(3, 4), None)
    assert np.abs(model.solve_hessian(model.gradient)).max() < 1e-3
    refined_error = compute_ica_error(x, mixing, kernel=kernel)
    assert refined_error < compute_amari_error(result["x/unmixing"], mixing) < 0.03


def test_outputs_follow_scale_order_and_sign_conventions():
    x = make_three_source_mixture()[0]
    result = daskdep.ica(x)
    sources, mixing = result["sources"].to_numpy(), result["x/mixing"].to_numpy()
    np.testing.assert_allclose(sources.std(axis=0, ddof=1), 1)
    np.testing.assert_allclose(sources @ mixing.T + x.mean(axis=0), x, atol=1e-10)
    assert (np.diff(result["variance_explained"]) <= 0).all()
    loadings = mixing / x.std(axis=0)[:, None]
    assert (loadings.max(axis=0) == np.abs(loadings).max(axis=0)).all()
    assert result["converged"]
    assert not result.attrs["notes"]
    rescaled = daskdep.ica(x * [1e-9, 1, 1e4] + [0, 1e6, 0])
    np.testing.assert_allclose(rescaled["sources"], sources, atol=1e-5)


def test_dependence_identifies_inseparable_pair():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 3000)
    sources = np.column_stack([np.cos(angle), np.sin(angle), rng.exponential(size=3000)])
    result = daskdep.ica(sources @ draw_mixing_matrix(3, rng).T)
    independent = np.abs(result["sources"].to_numpy().T @ (sources[:, 2] - 1)).argmax()
    dependence, pair = result["dependence"].to_numpy(), np.delete(np.arange(3), independent)
    np.testing.assert_allclose(dependence.diagonal(), 1)
    assert dependence[*pair] > 0.1
    assert dependence[independent, pair].max() < 0.005


@pytest.mark.parametrize("scale", [True, False])
def test_recovers_fewer_sources_than_noisy_channels(scale):
    x, mixing = make_three_source_mixture(n_channels=10)
    x += 0.02 * np.random.default_rng(1).standard_normal(x.shape)
    result = daskdep.ica(x, n_components=3, scale=scale)
    assert compute_amari_error(result["x/unmixing"], mixing) < 0.02
    assert compute_amari_error(np.linalg.pinv(result["x/mixing"]), mixing) < 0.02


def test_n_components_is_capped_at_rank():
    x, mixing = make_three_source_mixture(n_channels=5)
    result = daskdep.ica(np.column_stack([x, np.ones(len(x))]), n_components=5)
    assert has_note(result, "capped at 3")
    assert compute_amari_error(result["x/unmixing"][:, :5], mixing) < 0.02


def test_outliers_are_distinguished_from_heavy_tails():
    rng = np.random.default_rng(0)
    sources, mixing = rng.lognormal(size=(4000, 4)), draw_mixing_matrix(4, rng)
    x = sources / sources.std(axis=0) @ mixing.T
    assert not daskdep.ica(x).attrs["chosen"]["has_outliers"]
    assert compute_ica_error(add_outliers(x, 100, rng, 200), mixing) < 0.01


IRREGULAR_SOURCES = {
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "binary": lambda rng, shape: rng.integers(2, size=shape),
    "counts": lambda rng, shape: rng.poisson(2, shape),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.03),
    "noisy_sparse": lambda rng, shape: rng.normal(0, 0.02 + (rng.random(shape) < 0.01)),
    "sines": lambda rng, shape: np.sin(np.arange(shape[0])[:, None] * [0.011, 0.037, 0.13, 0.71]),
}


@pytest.mark.parametrize("kind", IRREGULAR_SOURCES)
def test_irregular_sources_are_separated_without_excluding_outliers(kind):
    rng = np.random.default_rng(0)
    sources, mixing = IRREGULAR_SOURCES[kind](rng, (4000, 4)), rng.standard_normal((4, 4))
    result = daskdep.ica(sources / sources.std(axis=0) @ mixing.T)
    assert compute_amari_error(result["x/unmixing"], mixing) < 0.005
    assert not result.attrs["notes"]


@pytest.mark.parametrize("parameters", [{"lags": 1}, {"lags": [1, 4], "refine": False}])
def test_lags_separate_gaussian_sources(parameters):
    rng = np.random.default_rng(0)
    mixing = draw_mixing_matrix(4, rng)
    x = draw_ar1_sources([0.9, 0.5, 0, -0.6], 10_000, rng) @ mixing.T
    result = daskdep.ica(x, **parameters)
    assert compute_amari_error(result["x/unmixing"], mixing) < 0.02
    assert not result.attrs["notes"]
    assert has_note(daskdep.ica(x), "pass lags")


def test_lags_preserve_accuracy_on_serially_independent_sources():
    x, mixing = make_three_source_mixture()
    assert compute_ica_error(x, mixing, lags=5) < 1.5 * compute_ica_error(x, mixing)


@pytest.mark.parametrize(("lags", "refine"), [(0, False), ([1, 50], True)])
def test_result_does_not_depend_on_block_boundaries(lags, refine, configure, tmp_path):
    x = make_three_source_mixture(BLOCKWISE_ROW_COUNT)[0]
    x = add_outliers(x, 1000, np.random.default_rng(0), 100)
    expected = daskdep.ica(x, lags=lags, refine=refine)
    assert expected.attrs["chosen"]["has_outliers"]
    configure({"max-block-rows": 17_000})
    location = write_zarr(tmp_path / "x.zarr", x, (17_000, 3))
    assert_same_values(daskdep.ica(location, lags=lags, refine=refine), expected, 1e-6)


def test_cluster_result_equals_local_result(configure, tmp_path, request):
    configure({"max-block-rows": 22_000})
    x = make_three_source_mixture(BLOCKWISE_ROW_COUNT)[0]
    expected = daskdep.ica(x, lags=2)
    request.getfixturevalue("client")
    location = write_zarr(tmp_path / "x.zarr", x, (22_000, 3))
    assert_same_values(daskdep.ica(location, lags=2), expected, 1e-6)


def test_cocktail_party_error(shared_data):
    cocktail = np.load(shared_data / "cocktail" / "jss_mixture.npz")
    assert compute_ica_error(cocktail["mixtures"], cocktail["mixing"]) < 0.0186


def test_fetal_heartbeat_matches_jade_reference(shared_data):
    leads = pd.read_csv(shared_data / "foetal_ecg" / "foetal_ecg.csv")
    reference = json.loads((shared_data / "foetal_ecg" / "reference.json").read_text())
    weights = reference["W_jade_on_sd_scaled"][reference["foetal_row_zero_based"]]
    sources = daskdep.ica(leads)["sources"].to_numpy()
    correlations = np.abs(np.corrcoef((leads / leads.std()) @ weights, sources.T)[0, 1:])
    assert correlations.max() > 0.95
    assert find_period(sources[:, correlations.argmax()]) == 112


def test_separates_speech_from_16_bit_wav_file(shared_data, tmp_path):
    paths = sorted((shared_data / "cocktail").glob("source[579].wav"))
    voices = np.column_stack([soundfile.read(path)[0] for path in paths])
    voices = (voices - voices.mean(axis=0)) / voices.std(axis=0)
    mixed = voices @ np.random.default_rng(0).uniform(0.2, 1, (3, 3))
    soundfile.write(tmp_path / "room.wav", mixed / np.abs(mixed).max(), 8000, "PCM_16")
    sources = daskdep.ica(f"{tmp_path}/room.wav")["sources"].to_numpy()
    assert compute_worst_recovery(voices, sources) > 0.999


def test_cli_reads_and_exports_wav_files(tmp_path):
    signals = np.random.default_rng(0).uniform(-0.9, 0.9, (500, 2))
    for index, channel in enumerate((signals @ [[0.6, 0.3], [0.4, 0.7]]).T):
        wavfile.write(tmp_path / f"microphone{index}.wav", 44_100, channel)
    run_cli("run", "ica", tmp_path / "microphone*.wav", "--out", tmp_path / "out.zarr")
    run_cli("export", tmp_path / "out.zarr", "--out", tmp_path / "voices.wav")
    run_cli("export", tmp_path / "out.zarr", "--out", tmp_path / "voice{}.wav", "--rate", 8000)
    default_rate, sources = wavfile.read(tmp_path / "voices.wav")
    explicit_rate, second_source = wavfile.read(tmp_path / "voice1.wav")
    assert (default_rate, explicit_rate) == (44_100, 8000)
    np.testing.assert_array_equal(second_source, sources[:, 1])
    assert compute_worst_recovery(signals, sources) > 0.99


@pytest.mark.parametrize("shape", [(50,), (3, 2), (10, 30)])
def test_tiny_inputs_give_finite_sources_and_a_note(shape):
    result = daskdep.ica(np.random.default_rng(0).random(shape))
    assert np.isfinite(result["sources"]).all()
    assert has_note(result, "is small for") == (len(shape) > 1)


def test_non_convergence_is_reported():
    result = daskdep.ica(make_three_source_mixture()[0], max_iter=1)
    assert not result["converged"]
    assert has_note(result, "not converged")


@pytest.mark.parametrize(
    ("shape", "parameters", "message"),
    [
        ((100, 2), {"lags": [50]}, "got lag 50"),
        ((100, 2), {"lags": 10**12}, "At most 64 lags"),
        ((100, 2), {"bandwidth": 1e-3}, "bandwidth"),
        ((500, 410), {}, "at most 400 sources"),
    ],
)
def test_invalid_parameters_raise_input_error(shape, parameters, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.ica(np.random.default_rng(0).random(shape), **parameters)
