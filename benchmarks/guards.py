"""The share of the MNIST benchmark's training time that goes to the checks that the ranks still agree.

The checks are timed inside the run, waiting included. Two separate runs differ by far more than the checks cost.
"""

from argparse import Namespace

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist


def run(options: Namespace) -> None:
    with unpacked_mnist(options.data_dir, options.images) as data_dir:
        job = ("--config", harness.ROOT / "configs" / "mnist_reference.yaml", "--data.data_dir", data_dir)
        timed = ("--trainer.max_epochs", options.epochs, "--trainer.callbacks+=benchmarks.contenders.probe.GuardClock")
        contenders = {
            name: [harness.lightning_app(options, "fit", *job, *timed, "--trainer.strategy", name)]
            for name in ("ddp", "fsdp", "pipeline")
        }
        results = harness.compare(contenders, options)
    for figures in (figures for rounds in results.values() for figures in rounds):
        figures["percent"] = 100 * figures["guard_seconds"] / figures["train_seconds"]
    columns = {"Training, s": ("train_seconds", ".1f"), "Checks, s": ("guard_seconds", ".3f"), "%": ("percent", ".2f")}
    harness.print_medians(results, columns)
    shares = harness.medians(results, "percent")
    harness.print_targets(*((f"Per cent under {name}", share, "at most", 2) for name, share in shares.items()))
