"""Train the shipped jobs on this machine's GPUs under each strategy and precision, and compare with one process."""

import argparse
import platform
import sys
import time
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.check_gpu.rows import Outcome, Row, all_rows
from benchmarks.check_gpu.supervisor import run_rows
from benchmarks.harness import positive, print_table


def parse() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser("python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "pretend", "cpu"], help="default: cuda, or without a GPU pretend")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="run the rows that have all these words")
    parser.add_argument("--row_seconds", type=positive, default=60, help="when a row counts as hung (default: 60)")
    parser.add_argument("--seconds", type=positive, default=450, help="when the rows that are left fail (default: 450)")
    options = parser.parse_args()
    if not (rows := [row for row in all_rows() if all(word in str(row) for word in options.only)]):
        parser.error(f"--only matches no row. A row has words like these: {all_rows()[-1]}.")
    return options, rows


def choose_device(wanted: str | None) -> tuple[str, str]:
    """What tells the ranks their device, and the same in words."""
    if wanted in (None, "cuda"):
        import torch

        if gpus := torch.cuda.is_available() and torch.cuda.device_count():
            name = torch.cuda.get_device_name(0)
            return "cuda", f"two GPUs ({name})" if gpus > 1 else f"one GPU ({name}), which the ranks share"
        print(f"torch {torch.__version__} finds no CUDA GPU on this machine.", flush=True)
        if wanted:
            sys.exit("--device cuda needs one. Check nvidia-smi, CUDA_VISIBLE_DEVICES and the build of torch.")
    if wanted == "cpu":
        return "cpu", "CPU processes, and not on a GPU"
    from tests.pretend_device import build

    if (library := build.library()) is None:
        sys.exit(f"Nothing was checked: {build.NEEDS}. For CPU processes, add --device cpu.")
    return library, "the tests' pretend device, and not on a GPU"


def report(outcomes: Mapping[Row, Outcome]) -> None:
    def cells(row: Row, outcome: Outcome) -> list[object]:
        times = (outcome.step_seconds, outcome.by_hand_seconds)
        return [
            row.job + ", killed and resumed" * row.is_killed,
            row.strategy,
            row.precision,
            row.ranks,
            "" if outcome.difference is None else f"{outcome.difference:.0e}",
            *("" if seconds is None else f"{1000 * seconds:.1f}" for seconds in times),
            outcome.status + f": {outcome.remark}" * bool(outcome.remark),
        ]

    for row, outcome in outcomes.items():
        if outcome.log:
            print(f"\n## {row}\n\n{outcome.log.strip()}")
    print()
    header = ["Job", "Strategy", "Precision", "Ranks", "Difference", "Step, ms", "By hand, ms", "Result"]
    print_table(header, (cells(*item) for item in outcomes.items()))


def main() -> int:
    start = time.monotonic()
    options, rows = parse()
    kind, place = choose_device(options.device)
    versions = f"Python {platform.python_version()}, torch {version('torch')} and Lightning {version('lightning')}"
    print(f"Checking on {place}, with {versions}.", flush=True)
    with TemporaryDirectory(prefix="check-gpu-") as folder:
        outcomes = run_rows(rows, kind, Path(folder), options.row_seconds, start + options.seconds)
    report(outcomes)
    counts = Counter(outcome.status for outcome in outcomes.values())
    has_passed = counts["ok"] > 0 and not counts["FAILED"]
    print(
        f"{'Passed' if has_passed else 'FAILED'} on {place}: {counts['ok']} ok, {counts['FAILED']} failed and "
        f"{counts['skipped']} skipped, in {time.monotonic() - start:.0f} s."
    )
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
