"""Tables of ready-made windows in HDF5 and .npz files, and PulseDB's subsets, read a few rows at a time."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_app.blood_pressure.readers.base import PPG_NAMES, ReadOptions, find_name
from lightning_app.blood_pressure.readers.labels import (
    DBP_NAMES,
    RECORD_NAMES,
    SBP_NAMES,
    SEXES,
    SUBJECT_NAMES,
    identifier,
)
from lightning_app.blood_pressure.recordings import DEMOGRAPHICS, Recording, WindowRows, check_readings
from lightning_app.errors import UserError

SIGNAL_NAMES = (*PPG_NAMES, "signals", "signal", "windows", "x")
LABEL_NAMES = ("label", "labels", "bp", "y")
RATE_NAMES = ("rate", "fs", "samplingrate", "samplerate")
# The published tables hold 7 s or 10 s at this rate, and do not say so.
USUAL_RATE = 125.0
PUBLISHED_SAMPLES = (875, 1250)
ROWS_AT_ONCE = 2048
IN_MEMORY_BYTES = 64 << 20
# A table without IDs is cut into this many records, since neighbouring rows tend to come from one person.
RUNS = 50


def read_windows(path: Path, name: str, options: ReadOptions) -> Iterator[WindowRows | Recording]:
    with _open(path) as arrays:
        names = list(arrays)
        signal = arrays[names[options.find_ppg(names, SIGNAL_NAMES)]]
        stated = _find(arrays, RATE_NAMES)
        rate = None if stated is None else float(np.ravel(stated[()])[0])
        pressures = _pressures(arrays)
        axes = [axis for axis, size in enumerate(signal.shape) if size > 1]
        if len(axes) == 1:
            yield _single_recording(name, arrays, signal, options.settle_rate(rate), pressures, options)
            return
        if len(axes) != 2:
            raise UserError(f"its PPG has shape {signal.shape}, but must be (windows, samples) or the transpose")
        if pressures is None and options.labelled:
            raise UserError(f"it has no pressures: neither label nor sbp and dbp; found: {', '.join(names)}")
        row_axis = _row_axis(signal.shape, axes, pressures)
        samples = signal.size // signal.shape[row_axis]
        if rate or options.rate or not (options.labelled or samples in PUBLISHED_SAMPLES):
            rate = options.settle_rate(rate)
        yield from _rows(name, arrays, signal, row_axis, (), rate, pressures, options)


def read_pulsedb(path: Path, name: str, options: ReadOptions) -> Iterator[WindowRows]:
    with h5py.File(path, "r", locking=False) as file:
        if "Subset/Signals" not in file:
            raise UserError(f"it has no Subset/Signals, as a PulseDB subset does; found: {', '.join(file)}")
        arrays = dict(file["Subset"])
        # (samples, channels, windows), where the channels are ECG, PPG and ABP.
        rate, ppg = options.settle_rate(USUAL_RATE), ((1, 1),)
        yield from _rows(name, arrays, arrays["Signals"], 2, ppg, rate, _pressures(arrays), options)


def _rows(
    name: str,
    arrays: Mapping[str, Any],
    signal: Any,
    row_axis: int,
    fixed: Sequence[tuple[int, int]],
    rate: float | None,
    pressures: np.ndarray | None,
    options: ReadOptions,
) -> Iterator[WindowRows]:
    """Runs of rows along ``row_axis``. ``fixed`` pairs other axes with the one position to read on them."""
    count = signal.shape[row_axis]
    if pressures is None or not options.labelled:
        pressures = np.full((count, 2), np.nan, np.float32)
    check_readings(pressures)
    keys = {"subject": SUBJECT_NAMES, "record": RECORD_NAMES, "start_s": ["start_s"], "sex": ["sex", "gender"]}
    wanted = {key: [key] for key in DEMOGRAPHICS} | keys
    columns = {key: array for key in wanted if (array := _find(arrays, wanted[key])) is not None}
    for key, array in columns.items():
        if array.size < count:  # Longer is fine: the MIMIC-III table's subject_idx is.
            raise UserError(f"its {key} has {array.size} entries for {count} windows")
    for first in range(0, count, ROWS_AT_ONCE):
        rows = range(first, min(first + ROWS_AT_ONCE, count))
        where = [slice(None)] * signal.ndim
        where[row_axis] = slice(rows.start, rows.stop)
        for axis, position in fixed:
            where[axis] = slice(position, position + 1)
        ppg = np.moveaxis(signal[tuple(where)], row_axis, 0).reshape(len(rows), -1).astype(np.float32, order="C")
        values = {key: _slice(array, rows) for key, array in columns.items()}
        texts = {key: _texts(values[key], columns[key]) for key in ("subject", "record", "sex") if key in values}
        if "sex" in texts:
            values["sex"] = np.array([SEXES.get(text.casefold(), np.nan) for text in texts["sex"]])
        if ids := [texts[key] for key in ("subject", "record") if key in texts]:
            records = ["/".join([name, *parts]) for parts in zip(*ids, strict=True)]
        elif options.labelled:
            run = -(-count // RUNS)
            records = [f"{name}/rows from {row - row % run}" for row in rows]
        else:
            records = [name] * len(rows)
        start_s = values.get("start_s", np.array(rows) * ppg.shape[1] / (rate or USUAL_RATE))
        people = {key: values[key].astype(float) for key in DEMOGRAPHICS if key in values}
        labels = pressures[rows.start : rows.stop]
        yield WindowRows(ppg, rate or USUAL_RATE, rate is None, labels, start_s, records, texts.get("subject"), people)


def _single_recording(
    name: str, arrays: Mapping[str, Any], ppg: Any, rate: float, pressures: np.ndarray | None, options: ReadOptions
) -> Recording:
    recording = Recording(name, np.ravel(ppg[()]).astype(float), rate, channels=tuple(arrays))
    if pressures is not None and len(pressures) == 1 and options.labelled:
        check_readings(pressures)
        recording.cuff = np.array([[np.nan, *pressures[0]]])
    elif (abp := options.find_abp(list(arrays))) is not None:
        recording.abp = np.ravel(list(arrays.values())[abp][()]).astype(float)
        if len(recording.abp) != len(recording.ppg):
            raise UserError(f"its PPG has {len(recording.ppg)} samples, but its pressure has {len(recording.abp)}")
    if (subject := _find(arrays, SUBJECT_NAMES)) is not None:
        recording.subject = _texts(np.ravel(subject[()])[:1], subject)[0]
    return recording


def _find(arrays: Mapping[str, Any], wanted: Sequence[str]) -> Any:
    found = find_name(list(arrays), wanted)
    return None if found is None else list(arrays.values())[found]


def _pressures(arrays: Mapping[str, Any]) -> np.ndarray | None:
    sbp, dbp, label = (_find(arrays, names) for names in (SBP_NAMES, DBP_NAMES, LABEL_NAMES))
    if sbp is not None and dbp is not None:
        return np.stack([np.ravel(sbp[()]), np.ravel(dbp[()])], axis=1).astype(np.float32)
    if label is None or 2 not in label.shape:
        return None
    pairs = np.atleast_2d(np.squeeze(label[()])).astype(np.float32, copy=False)
    return pairs if pairs.shape[1] == 2 else pairs.T


def _row_axis(shape: tuple[int, ...], axes: list[int], pressures: np.ndarray | None) -> int:
    """Along which axis the windows lie: the one as long as the labels, or else not as long as a published window."""
    if pressures is not None:
        axes = [axis for axis in axes if shape[axis] == len(pressures)]
        if not axes:
            raise UserError(f"its PPG has shape {shape}, but there are {len(pressures)} pairs of pressures")
    return min(axes, key=lambda axis: shape[axis] in PUBLISHED_SAMPLES)


def _slice(array: Any, rows: range) -> np.ndarray:
    """Some entries of a vector that may be stored as (n,), (n, 1) or (1, n)."""
    axis = int(np.argmax(array.shape))
    return np.ravel(array[(slice(None),) * axis + (slice(rows.start, rows.stop),)])


def _texts(values: np.ndarray, array: Any) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, h5py.Reference):  # MATLAB keeps each string elsewhere, as UTF-16 codes.
            return array.file[value][()].astype("<u2").tobytes().decode("utf-16-le").strip()
        if isinstance(value, bytes):
            return value.decode(errors="replace").strip()
        return value.strip() if isinstance(value, str) else identifier(str(value))

    return [text(value) for value in values.tolist()]


@contextmanager
def _open(path: Path) -> Iterator[dict[str, Any]]:
    """The file's arrays by name, still on disk."""
    if path.suffix.lower() != ".npz":
        with h5py.File(path, "r", locking=False) as file:  # A lock would fail on some read-only mounts.
            yield {key: item for key, item in file.items() if isinstance(item, h5py.Dataset)} | {
                key: np.asarray(value) for key, value in file.attrs.items() if key in RATE_NAMES
            }
        return
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        arrays = {}
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                try:
                    if member.file_size <= IN_MEMORY_BYTES:
                        arrays[key] = np.lib.format.read_array(stream)
                        continue
                    # NumPy cannot map an array inside an archive.
                    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "array.npy"
                    with copy.open("wb") as target:
                        shutil.copyfileobj(stream, target)
                    arrays[key] = np.load(copy, mmap_mode="r")
                except ValueError as error:
                    raise UserError(
                        f"its array {key} cannot be read ({error}). Pickled objects are never loaded: save numbers, "
                        "or text with astype(str)"
                    ) from None
        yield arrays
