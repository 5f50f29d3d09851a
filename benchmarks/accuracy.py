"""Test accuracy of an MNIST config, with another seed in each round."""

from argparse import Namespace, _ArgumentGroup

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist

TARGETS = {"mnist": 99.2, "mnist_reference": 98.6}


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--strategies", nargs="+", choices=["ddp", "fsdp", "pipeline"], default=["ddp"])
    group.add_argument("--recipe", choices=TARGETS, default="mnist")


def run(options: Namespace) -> None:
    results: harness.Results = {strategy: [] for strategy in options.strategies}
    with unpacked_mnist(options.data_dir, options.images) as data_dir:
        for seed in range(options.repeats):
            for strategy, rounds in results.items():
                settings = ("--data.data_dir", data_dir, "--seed_everything", seed, "--trainer.strategy", strategy)
                rounds.append(harness.run_once(harness.fit_and_test(options, options.recipe, *settings)))
    accuracy, seconds = harness.medians(results, "Accuracy/test"), harness.medians(results, "train_seconds")
    harness.print_table(
        ["", *(f"Seed {seed}" for seed in range(options.repeats)), "Training, s"],
        (
            [strategy, *(f"{figures['Accuracy/test']:.2%}" for figures in rounds), f"{seconds[strategy]:.1f}"]
            for strategy, rounds in results.items()
        ),
    )
    target = TARGETS[options.recipe]
    harness.print_targets(
        *((f"Median under {name}, %", round(100 * value, 2), "at least", target) for name, value in accuracy.items())
    )
