import os
from pathlib import Path

import h5py

from lightning_app.verification.sandbox import sandboxed


def test_a_file_that_is_updated_in_place_keeps_its_contents(folder):
    Path("notes").write_text("old")
    with h5py.File("table.h5", "w") as table:
        table["values"] = [1]
    with sandboxed():
        os.write(descriptor := os.open("notes", os.O_WRONLY), b"new")
        os.close(descriptor)
        with h5py.File("table.h5", "r+") as table:
            table["values"][0] = 2
        assert Path("notes").read_text() == "new"
    with h5py.File("table.h5") as table:
        assert (Path("notes").read_text(), table["values"][0]) == ("old", 1)
