"""Reading and writing WAV files, compared with SciPy's reader and writer."""

import numpy as np
import pytest
import soundfile
import xarray as xr
from scipy.io import wavfile

import daskdep
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.sound import open_sound, write_sound

SIGNALS = np.random.default_rng(0).uniform(-0.9, 0.9, (500, 2))


def make_sources(values=SIGNALS, **coords):
    return xr.DataArray(values, dims=("sample", "component"), coords=coords, name="sources")


def read_rows(location, rows=slice(None)):
    return open_sound(str(location)).array.read((rows, slice(None)))[0]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_reads_row_range_of_each_encoding(tmp_path, subtype):
    soundfile.write(tmp_path / "a[1].WAV", SIGNALS, 44_100, subtype)
    actual = read_rows(tmp_path / "a[1].WAV", slice(123, 456))
    np.testing.assert_allclose(actual, SIGNALS[123:456], atol=0.01 if "8" in subtype else 1e-4)


def test_glob_pattern_concatenates_channels(tmp_path):
    wavfile.write(tmp_path / "b.wav", 8000, SIGNALS)
    wavfile.write(tmp_path / "a.wav", 8000, -SIGNALS[:, 0])
    opened = open_sound(f"{tmp_path}/*.wav")
    assert opened.coords["channel"].to_numpy().tolist() == ["a", "b_0", "b_1"]
    assert opened.coords["time"][400] == 0.05
    np.testing.assert_array_equal(read_rows(tmp_path / "*.wav"), np.c_[-SIGNALS[:, 0], SIGNALS])


def test_invalid_files_raise_input_error(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, SIGNALS)
    wavfile.write(tmp_path / "ab.wav", 16_000, SIGNALS)
    (tmp_path / "text.wav").write_text("not sound")
    for name, message in ("a*", "16,000 Hz"), ("text", "text.wav as sound"), ("z", "no file"):
        with pytest.raises(daskdep.InputError, match=message):
            open_sound(f"{tmp_path}/{name}.wav")
    opened = open_sound(f"{tmp_path}/a.wav")
    wavfile.write(tmp_path / "a.wav", 8000, SIGNALS[:100])
    with pytest.raises(daskdep.InputError, match="shorter"):
        opened.array.read((slice(200, 300), slice(None)))


def test_export_of_several_blocks_normalizes_peaks_and_zeroes_missing_values(tmp_path):
    values = np.random.default_rng(0).uniform(-1, 1, (2**21 + 1000, 2)) * [1e-3, 50]
    values[7] = np.nan
    offsets = (np.arange(len(values)) * 1e9 / 44_100).astype("timedelta64[ns]")
    sources = make_sources(values, sample=np.datetime64("2020") + offsets).chunk(sample=900_000)
    write_sound(sources, tmp_path / "all.wav")
    rate, actual = wavfile.read(tmp_path / "all.wav")
    expected = np.nan_to_num(0.95 * values / np.nanmax(np.abs(values), axis=0))
    assert rate == 44_100
    assert np.abs(actual / 2**15 - expected).max() < 1e-4


def test_invalid_exports_raise_input_error(tmp_path):
    with pytest.raises(daskdep.InputError, match="Pass a rate"):
        write_sound(make_sources(), tmp_path / "a.wav")
    with pytest.raises(daskdep.InputError, match="not sound"):
        write_sound(make_sources().rename(sample="feature"), tmp_path / "a.wav", 8000)
    with pytest.raises(daskdep.InputError, match="Cannot write"):
        write_sound(make_sources(), tmp_path / "absent" / "a.wav", 8000)


def test_reads_from_non_local_filesystem(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, SIGNALS)
    StoragePath(f"memory://{tmp_path.name}").write("a.wav", (tmp_path / "a.wav").read_bytes())
    np.testing.assert_array_equal(read_rows(f"memory://{tmp_path.name}/*.wav"), SIGNALS)
