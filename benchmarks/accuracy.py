"""Test accuracy of the MNIST configs, with another seed in each round."""

from argparse import Namespace, _ArgumentGroup
from pathlib import Path

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist

STRATEGIES = ("ddp", "fsdp", "pipeline")


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--reference_seeds", type=harness.positive, default=5, help="it varies more (default: 5)")


def run(options: Namespace) -> None:
    with unpacked_mnist(options.data_dir, options.images) as data_dir:
        _measure(options, data_dir, "mnist", STRATEGIES, options.repeats, target=99.2)
        _measure(options, data_dir, "mnist_reference", STRATEGIES[:1], options.reference_seeds, target=98.6)


def _measure(
    options: Namespace, data_dir: Path, config: str, strategies: tuple[str, ...], seeds: int, target: float
) -> None:
    results: harness.Results = {name: [] for name in strategies if harness.is_selected(name, options)}
    for seed in range(seeds):
        for strategy, rounds in results.items():
            settings = ("--data.data_dir", data_dir, "--seed_everything", seed, "--trainer.strategy", strategy)
            rounds.append(harness.run_once(harness.fit_and_test(options, config, *settings)))
    accuracy, seconds = harness.medians(results, "Accuracy/test"), harness.medians(results, "train_seconds")
    harness.print_table(
        [f"{config}.yaml", *(f"Seed {seed}" for seed in range(seeds)), "Training, s"],
        (
            [strategy, *(f"{figures['Accuracy/test']:.2%}" for figures in rounds), f"{seconds[strategy]:.1f}"]
            for strategy, rounds in results.items()
        ),
    )
    harness.print_targets(
        *((f"Median under {name}, %", round(100 * value, 2), "at least", target) for name, value in accuracy.items())
    )
