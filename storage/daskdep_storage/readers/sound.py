"""WAV files: reads recordings and exports signals, block by block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from daskdep_storage.arrays import AbsentChunk, LabeledArray, Region, StoredArray
from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath

BLOCK_VALUE_COUNT = 2**22
PEAK_AMPLITUDE = 0.95
"""The peak of an exported signal, as a fraction of full scale."""
MAX_WAV_BYTES = 2**32 - 2**10
"""A larger file takes the RF64 header."""
MAX_SAMPLE_RATE = 2**24


def is_sound(location: str) -> bool:
    return location.lower().endswith(".wav")


def find_sound_files(location: str) -> list[StoragePath]:
    """Return the file at `location`, or the sorted matches of a pattern such as `dir/*.wav`."""
    file = StoragePath(location)
    if file.is_file():
        return [file]
    directory = StoragePath(location.rpartition("/")[0])
    names = [
        name for name in directory.list_names() if fnmatchcase(name, file.name) and name[0] != "."
    ]
    if not names:
        raise InputError(f"There is no file {location}.")
    return [directory / name for name in names]


def open_sound(location: str) -> LabeledArray:
    """Open the channels of all files as features in [-1, 1], labeled by the time in seconds."""
    files, shapes, names = find_sound_files(location), [], []
    for file in files:
        with _open_sound_file(file) as sound:
            shapes.append((sound.frames, sound.samplerate))
            stem, channels = file.name[:-4], sound.channels
        names += [stem] if channels == 1 else [f"{stem}_{number}" for number in range(channels)]
        if shapes[-1] != shapes[0]:
            both = ((files[0], *shapes[0]), (file, *shapes[-1]))
            sizes = ", but ".join(f"{f.name} has {n:,} samples at {hz:,} Hz" for f, n, hz in both)
            raise InputError(f"The files of {location} must be alike in length and rate: {sizes}.")
    n, rate = shapes[0]
    # A single file's channels are numbered, so that a fit applies to any other such file.
    labels = np.arange(len(names)) if len(files) == 1 else np.array(names, object)
    coords = {
        "time": xr.Variable("time", np.arange(n) / rate, {"units": "s"}),
        "channel": xr.Variable("channel", labels),
    }
    return LabeledArray(SoundArray(files, (n, len(names))), ("time", "channel"), coords)


class SoundArray(StoredArray):
    """Sound files of equal length, read by region."""

    def __init__(self, files: Sequence[StoragePath], shape: tuple[int, int]) -> None:
        self.files, self.shape, self.dtype = files, shape, np.dtype(np.float64)
        self.chunks = self.shards = (1, shape[1])

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        start, stop, _ = region[0].indices(self.shape[0])
        channels_by_file = []
        for file in self.files:
            with _open_sound_file(file) as sound:
                sound.seek(min(start, sound.frames))
                channels_by_file.append(sound.read(stop - start, always_2d=True))
            if len(channels_by_file[-1]) < stop - start:
                raise InputError(f"{file.url} has become shorter since it was opened.")
        return np.hstack(channels_by_file)[:, region[1]], []


@contextmanager
def _open_sound_file(file: StoragePath) -> Iterator[Any]:
    import soundfile

    try:
        with ExitStack() as stack:
            source = file.url if file.is_local else stack.enter_context(file.fs.open(file.url))
            yield stack.enter_context(soundfile.SoundFile(source))
    except soundfile.LibsndfileError as error:
        raise InputError(f"Cannot read {file.url} as sound: {error.error_string}") from error


def write_sound(signals: xr.DataArray, path: Path, rate: int | None = None) -> None:
    """Write signals along `sample` as the channels of a 16-bit file, each at full volume.

    The rate in Hz comes by default from the sample labels. Missing values become silence.
    """
    import soundfile

    if "sample" not in signals.dims or signals.ndim > 2 or signals.dtype.kind not in "iuf":
        raise InputError(
            f"{signals.name} is not sound: that takes numbers along sample and at most one other "
            f"dimension, not {signals.dtype} along {signals.dims}."
        )
    signals = signals.transpose("sample", ...)
    rate = _infer_sample_rate(signals) if rate is None else rate
    if not 1 <= rate <= MAX_SAMPLE_RATE:
        raise InputError(f"The rate must be from 1 to {MAX_SAMPLE_RATE:,} Hz, not {rate}.")
    peaks = np.max([np.abs(block).max(axis=0) for block in _iter_blocks(signals)], axis=0)
    gains = PEAK_AMPLITUDE / np.where(peaks > 0, peaks, 1)
    header = "WAV" if 2 * signals.size <= MAX_WAV_BYTES else "RF64"
    try:
        with soundfile.SoundFile(path, "w", rate, len(gains), "PCM_16", format=header) as sound:
            for block in _iter_blocks(signals):
                sound.write(block * gains)
    except soundfile.LibsndfileError as error:
        raise InputError(f"Cannot write {signals.name} as sound: {error.error_string}") from error


def _infer_sample_rate(signals: xr.DataArray) -> int:
    """Infer the rate from sample labels that are times or fractional seconds."""
    if "sample" in signals.coords and signals["sample"].dtype.kind in "fmM":
        steps = np.diff(signals["sample"].to_numpy())
        seconds = steps if steps.dtype.kind == "f" else steps / np.timedelta64(1, "s")
        median_step = np.median(seconds) if len(seconds) else 0
        if 0 < median_step < 1:
            return round(1 / seconds[np.abs(seconds - median_step) < median_step / 2].mean())
    raise InputError(f"The sample labels of {signals.name} give no rate. Pass a rate in Hz.")


def _iter_blocks(signals: xr.DataArray) -> Iterator[np.ndarray]:
    step = max(BLOCK_VALUE_COUNT * len(signals) // signals.size, 1)
    for start in range(0, len(signals), step):
        block = signals.variable[start : start + step].to_numpy().astype(np.float64)
        yield np.nan_to_num(block.reshape(len(block), -1), posinf=0, neginf=0)
