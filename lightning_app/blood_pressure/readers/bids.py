"""BIDS physio files: samples without a header, which JSON files describe."""

import json
import re
from pathlib import Path

import numpy as np

from lightning_app.blood_pressure.readers.layout import Table, with_units
from lightning_app.errors import UserError


def is_physio(path: Path) -> bool:
    return re.fullmatch(r"sub-.+_physio\.tsv(\.gz)?", path.name) is not None


def sidecars(path: Path) -> list[Path]:
    """The JSON files that apply, from the data set's root (up to three folders above) down to the file's own."""
    entities = {*path.name.split("_"), "physio.json"}
    found = [file for folder in path.absolute().parents[:4][::-1] for file in sorted(folder.glob("*physio.json"))]
    return [file for file in found if set(file.name.split("_")) <= entities]


def physio_table(path: Path, grid: np.ndarray) -> Table:
    about = {key: value for file in sidecars(path) for key, value in json.loads(file.read_bytes()).items()}
    names = about.get("Columns", [])
    if len(names) != grid.shape[1] or "SamplingFrequency" not in about:
        raise UserError(f"it needs a _physio.json file with its SamplingFrequency and its {grid.shape[1]} Columns")
    units = [about.get(name, {}).get("Units", "") for name in names]
    return Table(with_units(names, units), list(grid.T), float(about["SamplingFrequency"]))
