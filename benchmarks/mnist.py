"""The reference recipe (LeNet-5, Adam 1e-3, global batch 128), trained and tested in five ways.

Training time runs from the first step to the last. This project's includes its logging, progress bar and checkpoints.
It tests in a second command, where the others test at the end of their only one.
"""

from argparse import Namespace, _ArgumentGroup

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist

OURS, PLAIN, TEXTBOOK = "this project", "plain DDP script", "textbook Lightning"
ACCELERATE, TUNED = "Hugging Face Accelerate", "hand-tuned loop"


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--epochs", type=harness.positive, default=1, help="the full recipe has 5 (default: 1)")
    group.add_argument("--images", type=harness.positive, default=60000, help="also for accuracy and scaling")


def run(options: Namespace) -> None:
    with unpacked_mnist(options.data_dir, options.images) as data_dir:
        recipe = (data_dir, options.epochs, options.accelerator, options.devices)

        def script(name: str) -> list[harness.Command]:
            return [harness.torchrun(options.devices, f"benchmarks.contenders.{name}", *recipe)]

        settings = ("--data.data_dir", data_dir, "--trainer.max_epochs", options.epochs)
        contenders = {
            OURS: harness.fit_and_test(options, "mnist_reference", *settings),
            PLAIN: script("mnist_ddp"),
            TEXTBOOK: [harness.python("benchmarks.contenders.mnist_lightning", *recipe)],
            ACCELERATE: script("mnist_accelerate"),
            TUNED: script("mnist_tuned"),
        }
        results = harness.compare(contenders, options)
    print(f"Epochs: {options.epochs}, of {options.images:,} images.\n")
    columns = {
        "Training, s": ("train_seconds", ".1f"),
        "Whole command, s": ("command_seconds", ".1f"),
        "With testing, s": ("total_seconds", ".1f"),
        "Test accuracy": ("Accuracy/test", ".2%"),
    }
    harness.print_medians(results, columns)
    seconds = harness.medians(results, "train_seconds")
    harness.print_targets(
        (f"Speed over the {PLAIN}", harness.ratio(seconds, PLAIN, OURS), "at least", 3),
        (f"Speed over {TEXTBOOK}", harness.ratio(seconds, TEXTBOOK, OURS), "at least", 2.5),
        (f"Speed over {ACCELERATE}", harness.ratio(seconds, ACCELERATE, OURS), "at least", 1),
        (f"Time over the {TUNED}'s", harness.ratio(seconds, OURS, TUNED), "at most", 1.15),
    )
