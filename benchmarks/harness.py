"""Runs contenders as subprocesses, in alternation so that a machine's slow minutes fall on all alike."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.contenders.figures import FIGURES_FILE

ROOT = Path(__file__).resolve().parent.parent

Command = list[str]
Figures = dict[str, float]
Results = dict[str, list[Figures]]
"""For each contender, the figures of each round."""


class BenchmarkError(Exception):
    """A contender failed, or its data is missing."""


def positive(text: str) -> int:
    """The type of an option that counts something."""
    if int(text) < 1:
        raise ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def python(module: str, *arguments: object) -> Command:
    return [sys.executable, "-m", module, *map(str, arguments)]


def torchrun(processes: int, module: str, *arguments: object) -> Command:
    launch = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", processes)
    return python("torch.distributed.run", *launch, "-m", module, *arguments)


def lightning_app(options: Namespace, subcommand: str, *arguments: object) -> Command:
    """This project's real command line on the chosen devices, with a callback that reports its figures."""
    devices = ("--trainer.accelerator", options.accelerator, "--trainer.devices", options.devices)
    probe = "--trainer.callbacks+=benchmarks.contenders.probe.Probe"
    return python("lightning_app", subcommand, *arguments, *devices, probe)


def fit_and_test(options: Namespace, config: str, *arguments: object) -> list[Command]:
    """Train with a shipped config, then test the last checkpoint."""
    return [
        lightning_app(options, "fit", "--config", ROOT / "configs" / f"{config}.yaml", *arguments),
        lightning_app(options, "test", "--ckpt_path", f"runs/{config}/version_0/checkpoints/last.ckpt"),
    ]


def run_once(commands: Sequence[Command], environment: Mapping[str, str] | None = None) -> Figures:
    """Run commands one after another in a fresh, empty folder.

    Returns ``command_seconds`` for the first, ``total_seconds`` for all together, and what they passed to
    ``contenders.figures.report``. Of a figure that several ranks report, the largest counts.
    """
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        reports = Path(folder) / ".figures"
        reports.touch()
        # Each contender chooses its own allocator setting, as it would for a user who has set none.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables |= {FIGURES_FILE: str(reports), **(environment or {})}
        if sys.platform == "linux":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")
        start, ends = time.perf_counter(), []
        for command in commands:
            done = subprocess.run(
                command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
            )
            if done.returncode:
                raise BenchmarkError(f"{shlex.join(command)} ended with {done.returncode}:\n{done.stdout[-5000:]}")
            ends.append(time.perf_counter() - start)
        figures = {"command_seconds": ends[0], "total_seconds": ends[-1]}
        for line in reports.read_text().splitlines():
            for name, value in json.loads(line).items():
                figures[name] = max(value, figures.get(name, value))
        return figures


def is_selected(name: str, options: Namespace) -> bool:
    """Whether ``--only`` admits the contender ``name``."""
    return any(word in name for word in options.only or [""])


def compare(
    contenders: Mapping[str, Sequence[Command]], options: Namespace, environment: Mapping[str, str] | None = None
) -> Results:
    """Run each contender that ``--only`` admits once in each of ``--repeats`` rounds."""
    results: Results = {name: [] for name in contenders if is_selected(name, options)}
    if not results:
        raise BenchmarkError(f"--only matches none of: {', '.join(contenders)}.")
    for number in range(1, options.repeats + 1):
        for name, rounds in results.items():
            rounds.append(run_once(contenders[name], environment))
            figures = ", ".join(f"{figure} {value:.4g}" for figure, value in rounds[-1].items())
            print(f"round {number}, {name}: {figures}", file=sys.stderr, flush=True)
    return results


def medians(results: Results, figure: str) -> dict[str, float]:
    return {name: statistics.median(figures[figure] for figures in rounds) for name, rounds in results.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_medians(results: Results, columns: Mapping[str, tuple[str, str]]) -> None:
    """A row for each contender. ``columns`` maps a heading to a figure and its format."""

    def cell(rounds: list[Figures], figure: str, form: str) -> str:
        values = [figures[figure] for figures in rounds]
        spread = f" ({min(values):{form}} to {max(values):{form}})" if min(values) != max(values) else ""
        return f"{statistics.median(values):{form}}{spread}"

    rows = ([name, *(cell(rounds, *column) for column in columns.values())] for name, rounds in results.items())
    print_table(["", *columns], rows)


def ratio(values: Mapping[str, float], numerator: str, denominator: str) -> float | None:
    """None where ``--only`` has left a contender out."""
    return values[numerator] / values[denominator] if numerator in values and values.get(denominator) else None


def print_targets(*targets: tuple[str, float | None, str, float]) -> None:
    """Each target is what was measured, its value, "at least" or "at most", and the bound."""
    rows = [
        (name, f"{value:.2f}", f"{side} {bound:g}", "yes" if _meets(value, side, bound) else "no")
        for name, value, side, bound in targets
        if value is not None
    ]
    if rows:
        print_table(["", "Measured", "Target", "Met"], rows)


def _meets(value: float, side: str, bound: float) -> bool:
    return {"at least": value >= bound, "at most": value <= bound}[side]
