import os
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lightning_app.blood_pressure import cache, ingest
from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import signals, window_arrays, write_hdf5


def entries(tmp_path):
    return [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


def test_an_entry_is_reused_until_files_or_settings_change(data, load, tmp_path):
    signals()[["time", "ppg"]].to_csv(data / "r.csv", index=False)
    labels = data / "labels.csv"
    labels.write_text("record,sbp,dbp\nr,120,80")
    first = load(data)
    written = (first.folder / cache.INPUTS_FILE).stat()
    assert (load(data).folder / cache.INPUTS_FILE).stat().st_mtime_ns == written.st_mtime_ns

    before = labels.stat()
    labels.write_text("record,sbp,dbp\nr,130,80")
    os.utime(labels, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(data).table()["sbp"].tolist() == [130, 130]
    assert len(entries(tmp_path)) == 1
    assert np.isfinite(first.take(np.arange(2))).all() and len(first.table()) == 2  # A running job keeps its data.

    assert load(data, Preparation(window_seconds=5)).shape == (3, 1, 625)
    assert sorted(path.name for path in data.iterdir()) == ["labels.csv", "r.csv"]


def test_a_damaged_entry_is_made_again(data, load):
    arrays = window_arrays()
    write_hdf5(data / "t.h5", arrays)
    os.truncate(load(data).folder / cache.INPUTS_FILE, 100)
    np.testing.assert_equal(load(data).take(np.array([23]))[0, 0], arrays["ppg"][23])


def test_two_runs_at_once_prepare_once(data, load, tmp_path):
    finished = load(write_hdf5(data / "t.h5", window_arrays())).folder
    writes, together = [], threading.Barrier(3)

    def run(_):
        together.wait()
        return cache.cached(tmp_path / "other", "settings", [], write).shape

    def write(folder):
        writes.append(shutil.copytree(finished, folder, dirs_exist_ok=True))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [(24, 1, 875)] * 3
    assert len(writes) == 1


def test_a_killed_run_leaves_nothing_in_the_way_and_needs_no_torch(data, load, tmp_path):
    write_hdf5(data / "t.h5", window_arrays())
    script = f"""
import os, signal, sys
from pathlib import Path
from lightning_app.blood_pressure import ingest, signals
from lightning_app.blood_pressure.readers.base import ReadOptions
assert "torch" not in sys.modules
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
request = ingest.Request(signals.Preparation(tables_unchanged=True), True, True)
ingest.load_files(Path({str(data)!r}), ReadOptions(), request, Path({str(tmp_path / "cache")!r}))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert [path.suffix for path in entries(tmp_path)] == [".partial"]
    assert [load(data).folder] == entries(tmp_path)


def test_large_entries_and_workers_read_the_same_rows(data, load, monkeypatch):
    arrays = window_arrays(200)
    windows = load(write_hdf5(data / "t.h5", arrays))
    monkeypatch.setattr(cache, "RESIDENT_BYTES", 0)
    rows = np.random.default_rng(0).permutation(200)
    sent = pickle.dumps(windows)
    assert len(sent) < 1000
    np.testing.assert_equal(pickle.loads(sent).take(rows)[:, 0], arrays["ppg"][rows])


def test_the_table_of_windows_is_built_without_a_second_copy(data, load):
    windows = load(write_hdf5(data / "t.h5", window_arrays(5000)))
    first = windows.table()
    tracemalloc.start()
    try:
        table = windows.table()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(table) == 5000
    assert table.equals(first)
    assert peak < 1.5 * kept


def test_the_cache_is_never_in_the_data_and_must_be_writable(data, tmp_path):
    signals().to_csv(data / "r.csv", index=False)
    (tmp_path / "file").touch()
    for folder, cause in ((data / "cache", "inside the data folder"), (tmp_path / "file", "Cannot write")):
        with pytest.raises(UserError, match=cause):
            ingest.load_files(data, ReadOptions(), ingest.Request(Preparation()), folder)
    assert [path.name for path in data.iterdir()] == ["r.csv"]


def test_an_entry_of_an_earlier_version_is_neither_served_nor_touched(data, load, tmp_path, monkeypatch):
    signals().to_csv(data / "r.csv", index=False)
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "VERSION", 1)
        old = load(data).folder
    contents = {path: path.read_bytes() for path in old.iterdir()}
    assert load(data).folder != old
    assert {path: path.read_bytes() for path in old.iterdir()} == contents
