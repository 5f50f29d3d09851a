"""The arrays in HDF5, NumPy and MATLAB files, by name."""

import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.io import loadmat

from lightning_app.blood_pressure.readers.base import RATE_NAMES, plain
from lightning_app.blood_pressure.readers.labels import identifier
from lightning_app.errors import UserError

IN_MEMORY_BYTES = 64 << 20


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Any]]:
    """The file's arrays, still on disk where the format allows it. Those in a struct or group go by their own names."""
    with ExitStack() as stack:
        if path.suffix.lower() == ".npz":
            yield _npz(stack.enter_context(zipfile.ZipFile(path)), stack)
            return
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r")
            found = dict(_leaves({name: array[name] for name in array.dtype.names or ()} or {"data": array}))
        elif path.suffix.lower() == ".mat" and not h5py.is_hdf5(path):
            found = dict(_leaves(loadmat(path, simplify_cells=True)))
        else:
            # A lock would fail on some read-only mounts.
            found = dict(_leaves(stack.enter_context(h5py.File(path, "r", locking=False))))
        uses = Counter(parts[-1] for parts in found)
        yield {parts[-1] if uses[parts[-1]] == 1 else ".".join(parts): array for parts, array in found.items()}


def texts(values: np.ndarray, array: Any) -> list[str]:
    """Some ``values`` of an ``array`` of IDs or words, however the file stores them."""

    def text(value: Any) -> str:
        if isinstance(value, h5py.Reference):  # MATLAB keeps each string elsewhere.
            return matlab_text(array.file[value])
        if isinstance(value, bytes):
            return value.decode(errors="replace").strip()
        return value.strip() if isinstance(value, str) else identifier(str(value))

    return [text(value) for value in values.tolist()]


def matlab_text(codes: h5py.Dataset) -> str:
    return str(codes[()].astype("<u2").tobytes().decode("utf-16-le").strip())


def _leaves(group: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, item in group.items():
        if key.startswith(("#", "__")) or item is None:  # MATLAB's and SciPy's own entries, and broken links.
            continue
        if isinstance(item, list) and item and all(isinstance(each, dict) for each in item):  # An array of structs.
            item = {field: [each[field] for each in item] for field in item[0]}
        if isinstance(item, Mapping):
            if len(above) < 4:
                yield from _leaves(item, (*above, key))
        elif not isinstance(item, h5py.Dataset):
            if not isinstance(item, list) or len({np.shape(each) for each in item}) == 1:
                yield (*above, key), np.asarray(item)
        else:
            yield (*above, key), np.asarray(matlab_text(item)) if item.attrs.get("MATLAB_class") == b"char" else item
    for key, value in getattr(group, "attrs", {}).items():
        if plain(key) in RATE_NAMES:
            yield (*above, key), np.asarray(value)


def _npz(archive: zipfile.ZipFile, stack: ExitStack) -> dict[str, Any]:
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
    return arrays
