import pytest

from lightning_app.blood_pressure import ingest
from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.signals import Preparation


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


@pytest.fixture
def data(tmp_path):
    """An empty data folder."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def load(tmp_path):
    """Prepares a folder or file as the data module would by default."""

    def load(path, preparation=None, **options):
        request = ingest.Request(preparation or Preparation(tables_unchanged=True), True, preparation is None)
        return ingest.load_files(path, ReadOptions(**options), request, tmp_path / "cache")

    return load
