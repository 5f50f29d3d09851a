"""Which files a folder holds, and which reader each of them needs."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
from scipy.io import whosmat

from lightning_app.blood_pressure.readers import bids, edf, pulsedb, tables, uci, wfdb_records, window_tables
from lightning_app.blood_pressure.readers.base import Format, Item, ReadOptions, Source, find_name, reading
from lightning_app.blood_pressure.readers.cells import TABLE_SUFFIXES, TEXT_SUFFIXES, suffix_of, without_suffix
from lightning_app.blood_pressure.readers.labels import Labels, is_label_table
from lightning_app.blood_pressure.recordings import Recording, WindowRows
from lightning_app.console import say
from lightning_app.errors import UserError

WINDOW_SUFFIXES = (".h5", ".hdf5", ".hdf", ".npz", ".npy")
SUFFIXES: dict[Format, tuple[str, ...]] = {
    "ppg-bp": (".txt",),
    "wfdb": (".hea",),
    "table": TABLE_SUFFIXES,
    "windows": (*WINDOW_SUFFIXES, ".mat"),
    "uci": (".mat", *TEXT_SUFFIXES),
    "pulsedb": (".mat", ".h5", ".hdf5"),
    "edf": (".edf", ".bdf"),
}
KNOWN_SUFFIXES = sorted({suffix for suffixes in SUFFIXES.values() for suffix in suffixes})
# What lies beside recordings without being one. Our own predictions would pass for a label table.
_NOT_DATA = re.compile(r"[.~].*|__macosx|(readme|licen[cs]e|sha\d+sums|md5sums).*\.txt|predictions\.csv", re.IGNORECASE)


def find_files(path: Path, options: ReadOptions) -> list[Path]:
    """Every file on which the data at ``path`` depend, in natural order (2 before 10)."""
    if not path.exists():
        folders = sorted(each.name for each in path.parent.glob("[!.]*") if each.is_dir())[:20]
        hint = f" The folders in {path.parent} are: {', '.join(folders)}." if folders else ""
        raise UserError(f"{path} does not exist. Check --data.data_dir and --data.data_type.{hint}")
    if path.is_dir():
        files = {file for file in _walk(path) if suffix_of(file) in KNOWN_SUFFIXES}
    else:
        files = {_header_for(path)}
    for _ in range(2):  # A header names its segments' headers, and those their signal files.
        headers = [file for file in files if file.suffix == ".hea"]
        files |= {part for header in headers for part in wfdb_records.parts_of(header) if part.is_file()}
    files |= {sidecar for file in files if bids.is_physio(file) for sidecar in bids.sidecars(file)}
    if options.labelled:
        files |= _tables_above(path, files, options)
        if options.labels:
            if not (labels := Path(options.labels).expanduser()).is_file() and not (labels := path / labels).is_file():
                raise UserError(f"The label table {options.labels} does not exist. Check --data.labels.")
            files.add(labels)
    return sorted((file for file in files if file.is_file()), key=_natural)


def find_sources(path: Path, files: list[Path], options: ReadOptions) -> list[Source]:
    """A source for each of ``files`` that holds signals."""
    root = path if path.is_dir() else path.parent
    parts = {part for file in files if file.suffix == ".hea" for part in wfdb_records.parts_of(file)}
    files = [file for file in files if file not in parts]
    ppg_bp = {file for file in files if _is_ppg_bp(file, options)}
    named = Path(options.labels).name if options.labels else None
    label_tables = {
        file.resolve(): file
        for file in files
        if suffix_of(file) in TABLE_SUFFIXES and file not in ppg_bp and file != path
        if file.name == named or is_label_table(file, options)
    }
    chosen = [file for file in label_tables.values() if not named or file.name == named or file.stem != "labels"]
    labels = Labels(chosen if options.labelled else [], options)
    # Beside its labels, PPG-BP has a workbook of quality scores.
    files = [file for file in files if not (ppg_bp and file.suffix == ".xlsx")]
    suffixes = SUFFIXES[options.format] if options.format else KNOWN_SUFFIXES
    files = [file for file in files if file.resolve() not in label_tables]
    files = [file for file in files if suffix_of(file) in suffixes or file == path]
    if not files:
        what = f"recordings in the format {options.format}" if options.format else "recordings"
        kinds = ", ".join(suffix for suffix in suffixes if suffix.count(".") == 1)
        raise UserError(f"{path} holds no {what}. These kinds of file are read: {kinds}.")
    return [Source(str(f.relative_to(root)), partial(_read, f, root, labels, options), labels.notes) for f in files]


def read_recordings(path: str | os.PathLike[str], options: ReadOptions | None = None) -> Iterator[Item]:
    """The raw contents of a folder or file, without the cache. A faulty file is an error here."""
    target, options = Path(path), options or ReadOptions()
    sources = find_sources(target, find_files(target, options), options)
    for source in sources:
        with reading(source.name):
            for item in source.items():
                for each in item.items() if isinstance(item, Source) else [item]:
                    for note in each.notes if isinstance(each, Recording) else ():
                        say(f"{source.name}: {note}.")
                    yield each
    for note in sources[-1].notes():
        say(note)


def recognise(file: Path, options: ReadOptions) -> Format:
    suffix = suffix_of(file)
    if options.format:
        return options.format
    if suffix == ".hea":
        return "wfdb"
    if suffix in TABLE_SUFFIXES or suffix not in KNOWN_SUFFIXES:  # Devices give their text files any name.
        return "ppg-bp" if _is_ppg_bp(file, options) else "table"
    if suffix in SUFFIXES["edf"]:
        return "edf"
    if suffix in (".npz", ".npy"):
        return "windows"
    if suffix == ".mat" and not h5py.is_hdf5(file):
        kinds = {name: kind for name, _, kind in whosmat(file)}
        names, has_cells = list(kinds), "cell" in kinds.values()
    else:
        with h5py.File(file, "r", locking=False) as contents:
            names = [name for name in contents if not name.startswith("#")]
            has_cells = suffix == ".mat" and uci.cell_array(contents) is not None
    if pulsedb.SUBSET in names or pulsedb.SEGMENTS in names:
        return "pulsedb"
    # A cell array, such as one of IDs, may only accompany a signal.
    has_signal = options.names_ppg(names) or find_name(names, window_tables.SIGNAL_NAMES) is not None
    return "uci" if has_cells and not (has_signal and len(names) > 1) else "windows"


def _read(file: Path, root: Path, labels: Labels, options: ReadOptions) -> Iterator[Item]:
    readers = {
        "ppg-bp": tables.read_ppg_bp,
        "wfdb": wfdb_records.read_wfdb,
        "table": tables.read_table,
        "windows": window_tables.read_windows,
        "uci": uci.read_mat if file.suffix.lower() == ".mat" else tables.read_table,
        "pulsedb": pulsedb.read_pulsedb,
        "edf": edf.read_edf,
    }
    name = without_suffix(file.relative_to(root))
    yield from _labelled(readers[recognise(file, options)](file, name, options), name, labels)


def _labelled(items: Iterator[Item], name: str, labels: Labels) -> Iterator[Item]:
    for item in items:
        if isinstance(item, Recording):
            labels.apply(item, name)
        elif isinstance(item, WindowRows):
            if subject := labels.subject_of(name):
                item.subjects = [subject] * len(item.records)
        else:
            item = Source(item.name, partial(_labelled, item.read(), name, labels))
        yield item


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        # A link back to a folder above would never end.
        folders[:] = [
            f for f in sorted(folders) if not _NOT_DATA.fullmatch(f) and Path(parent, f).resolve() not in seen
        ]
        yield from (Path(parent, name) for name in files if not _NOT_DATA.fullmatch(name))


def _header_for(file: Path) -> Path:
    header = file.with_suffix(".hea")
    return header if file.suffix in (".dat", ".mat") and header.is_file() else file


def _tables_above(path: Path, files: set[Path], options: ReadOptions) -> set[Path]:
    """Where label tables may lie beside a single file, or beside the subfolder that is read."""
    stems = {"subjects", "labels"} if options.subfolder or path.is_file() else set()
    if path.name == tables.PPG_BP_FOLDER:
        stems.add("PPG-BP dataset")
    stems -= {file.stem for file in files}
    return {path.absolute().parent / (stem + suffix) for stem in stems for suffix in TABLE_SUFFIXES}


def _is_ppg_bp(file: Path, options: ReadOptions) -> bool:
    if options.format not in (None, "ppg-bp") or file.suffix != ".txt":
        return False
    placed = options.format == "ppg-bp" or file.absolute().parent.name == tables.PPG_BP_FOLDER
    return placed and re.fullmatch(r"\d+_\d+", file.stem) is not None


def _natural(path: Path) -> tuple[list[int | str], str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))], str(path)
