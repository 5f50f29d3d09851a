"""Time and memory of one epoch of the reference recipe, on a tenth of MNIST and on all of it."""

from argparse import Namespace

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist

REPEATS = 1


def run(options: Namespace) -> None:
    tenth = max(options.images // 10, 1)
    small, large = f"{tenth:,} images", f"{10 * tenth:,} images"
    settings = ("--config", harness.ROOT / "configs" / "mnist_reference.yaml", "--trainer.max_epochs", 1)
    with unpacked_mnist(options.data_dir, tenth) as few, unpacked_mnist(options.data_dir, 10 * tenth) as many:
        contenders = {
            name: [harness.lightning_app(options, "fit", *settings, "--data.data_dir", data_dir)]
            for name, data_dir in ((small, few), (large, many))
        }
        results = harness.compare(contenders, options)
    columns = {
        "Whole command, s": ("command_seconds", ".1f"),
        "Training, s": ("train_seconds", ".2f"),
        "Peak MB a rank, above imports": ("peak_mb", ".0f"),
    }
    harness.print_medians(results, columns)
    harness.print_targets(
        *(
            (f"Growth of: {heading}", harness.ratio(harness.medians(results, figure), large, small), "at most", 10)
            for heading, (figure, _) in columns.items()
        )
    )
