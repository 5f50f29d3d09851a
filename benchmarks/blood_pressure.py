"""Epochs of configs/blood_pressure.yaml on challenge-2015, beside a hand-written DDP loop.

Both train and validate the same network on the same windows. This project's time includes its logging and checkpoints.
"""

from argparse import Namespace, _ArgumentGroup

from benchmarks import harness

OURS, BY_HAND = "this project", "hand-written DDP loop"


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--bp_epochs", type=harness.positive, default=5, help="epochs to average over (default: 5)")


def run(options: Namespace) -> None:
    data_dir = options.data_dir / "challenge-2015"
    if not data_dir.is_dir():
        raise harness.BenchmarkError(f"{data_dir} does not exist. Point --data_dir at the folder that holds it.")
    config = ("--config", harness.ROOT / "configs" / "blood_pressure.yaml")
    settings = ("--data.data_dir", data_dir, "--trainer.max_epochs", options.bp_epochs)
    script = ("benchmarks.contenders.blood_pressure_ddp", data_dir, options.bp_epochs, options.accelerator)
    contenders = {
        OURS: [harness.lightning_app(options, "fit", *config, *settings)],
        BY_HAND: [harness.torchrun(options.devices, *script)],
    }
    results = harness.compare(contenders, options)
    for rounds in results.values():
        for figures in rounds:
            figures["epoch_seconds"] = figures["train_seconds"] / options.bp_epochs
    harness.print_medians(results, {"An epoch, s": ("epoch_seconds", ".2f")})
    seconds = harness.medians(results, "epoch_seconds")
    harness.print_targets((f"Time over the {BY_HAND}'s", harness.ratio(seconds, OURS, BY_HAND), "at most", 1.15))
