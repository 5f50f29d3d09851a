import sys
from argparse import Namespace

import pytest

from benchmarks import harness
from benchmarks.__main__ import discover
from benchmarks.mnist_files import unpacked_mnist
from lightning_app.data.mnist import read_idx
from tests.jobs.fake_mnist import write_fake_mnist


def program(code):
    return [sys.executable, "-c", f"from benchmarks.contenders.figures import Memory, report\n{code}"]


def test_benchmarks_are_found_and_their_helpers_are_not():
    found = set(discover())
    assert found >= {"accuracy", "cuts", "large", "mnist", "scaling", "startup"}
    assert not found & {"harness", "contenders", "mnist_files"}


def test_contenders_alternate_and_the_table_holds_their_medians(tmp_path, capsys):
    turn = f"log = open({str(tmp_path / 'turns')!r}, 'a'); log.write('x'); report(turn=log.tell() ** 2)"
    contenders = {name: [program(turn)] for name in ("first kept", "left out", "second kept")}
    results = harness.compare(contenders, Namespace(repeats=3, only=["kept"]))
    harness.print_medians(results, {"Turn": ("turn", "d")})
    turns = harness.medians(results, "turn")
    harness.print_targets(
        ("high", harness.ratio(turns, "second kept", "first kept"), "at least", 1.5),
        ("low", harness.ratio(turns, "second kept", "first kept"), "at most", 1.5),
        ("unknown", harness.ratio(turns, "left out", "first kept"), "at most", 1),
    )
    rows = [line for line in capsys.readouterr().out.splitlines() if line[2:3].isalpha()]
    assert rows == [
        "| first kept | 9 (1 to 25) |",
        "| second kept | 16 (4 to 36) |",
        "| high | 1.78 | at least 1.5 | yes |",
        "| low | 1.78 | at most 1.5 | no |",
    ]


def test_memory_is_the_highest_peak_reported_even_once_it_is_freed():
    commands = [program(f"memory = Memory(); b'x' * ({mb} << 20); report(mb=memory.peak_mb())") for mb in (60, 20)]
    assert harness.run_once(commands)["mb"] == pytest.approx(60, abs=5)


def test_a_failing_contender_shows_its_output():
    with pytest.raises(harness.BenchmarkError, match=r"(?s)ended with 1.*ZeroDivisionError"):
        harness.run_once([program("1 / 0")])


def test_mnist_is_unpacked_and_cut_short(tmp_path):
    packed = write_fake_mnist(tmp_path, train=40, test=12)
    with unpacked_mnist(tmp_path, 20) as copy:
        for name, dimensions in (("train-images-idx3-ubyte", 3), ("t10k-labels-idx1-ubyte", 1)):
            expected = read_idx(packed / f"{name}.gz", dimensions)[:20]
            assert read_idx(copy / "MNIST" / "raw" / name, dimensions).equal(expected)
    with pytest.raises(harness.BenchmarkError, match="Set --data_dir"), unpacked_mnist(tmp_path / "nowhere", 20):
        pass
