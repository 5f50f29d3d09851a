import os
import pickle
import sys

import pytest

from lightning_app import launch


def test_the_first_ranks_result_and_every_ranks_output_come_back(capsys):
    class Local:
        greeting = "rank"

    def work():
        print(f"{Local.greeting} {os.environ['LOCAL_RANK']}\n", end="")
        return Local(), os.environ["LOCAL_RANK"]

    instance, rank = launch(work, 3)
    assert (type(instance), rank) == (Local, "0")
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1", "rank 2"]


def test_an_error_ends_the_other_ranks_and_is_raised_with_its_rank(tmp_path):
    def work():
        import time

        if os.environ["LOCAL_RANK"] == "0":
            (tmp_path / "new").write_text(str(os.getpid()))
            (tmp_path / "new").rename(tmp_path / "pid")
            time.sleep(600)
        while not (tmp_path / "pid").exists():
            time.sleep(0.01)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="On rank 1"):
        launch(work, 2)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_rank_that_dies_without_a_word_is_named():
    with pytest.raises(RuntimeError, match="Rank 0 was killed by signal 9"):
        launch(lambda: os.kill(os.getpid(), 9), 1)


def test_objects_of_a_notebooks_own_classes_can_be_pickled_by_name_on_the_ranks(monkeypatch):
    scaler = type("Scaler", (), {"__module__": "__main__", "scale": 100})
    monkeypatch.setattr(sys.modules["__main__"], "Scaler", scaler, raising=False)
    assert type(pickle.loads(launch(lambda: pickle.dumps(scaler()), 1))) is scaler
