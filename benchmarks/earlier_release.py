"""The runs of ``mnist``, ``large`` and ``language_model``, in alternation with those of another checkout.

Make that with ``git worktree add ../earlier 5ae9dab``. Pipelines also run with recomputation, and in 1F1B's order.
"""

import json
from argparse import Namespace, _ArgumentGroup
from pathlib import Path

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist

REPEATS = 1
_PIPELINES = {"recomputed": {"activation_checkpointing": True}, "1F1B": {"whole_batch": False}}


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--earlier", type=Path, default=Path("../earlier"), help="the checkout (default: ../earlier)")


def run(options: Namespace) -> None:
    if not (options.earlier / "lightning_app").is_dir():
        raise harness.BenchmarkError(f"{options.earlier} is no checkout of this project. Give one as --earlier.")
    devices = options.accelerator, options.devices

    def large(layout: str, *more: str) -> harness.Command:
        return harness.python("benchmarks.contenders.large_ours", layout, options.width, options.steps, *devices, *more)

    def language(layout: str, *more: str) -> harness.Command:
        job = options.model, options.steps, *devices
        return harness.python("benchmarks.contenders.language_ours", layout, "fixed", *job, *more)

    with unpacked_mnist(options.data_dir, options.images) as data_dir:
        settings = "--data.data_dir", data_dir, "--trainer.max_epochs", options.epochs
        jobs = {"mnist": harness.fit_and_test(options, "mnist_reference", *settings)[0]}
        jobs |= {f"{job.__name__}, {one}": job(one) for job in (large, language) for one in ("ddp", "fsdp", "pipeline")}
        contenders = {}
        for name, command in jobs.items():
            contenders[f"{name}, earlier"] = [["env", f"PYTHONPATH={options.earlier.resolve()}", *command]]
            contenders[f"{name}, now"] = [command]
        for job in (large, language):
            contenders |= {
                f"{job.__name__}, {n}": [job("pipeline", json.dumps(more))] for n, more in _PIPELINES.items()
            }
        results = harness.compare(contenders, options, {"OMP_NUM_THREADS": "1"})
    for figures in (figures for rounds in results.values() for figures in rounds):
        figures.setdefault("step_seconds", figures.get("train_seconds", 0))
    harness.print_medians(results, {"Seconds": ("step_seconds", ".2f"), "Peak MB a rank": ("peak_mb", ".0f")})
    seconds, memory = harness.medians(results, "step_seconds"), harness.medians(results, "peak_mb")
    harness.print_targets(
        *(
            (f"Time, {name}", harness.ratio(seconds, f"{name}, now", f"{name}, earlier"), "at most", 1.05)
            for name in jobs
        ),
        *(
            (f"Memory, {n}", harness.ratio(memory, f"{n}, now", f"{n}, earlier"), "at most", 1)
            for n in jobs
            if "fsdp" in n
        ),
    )
