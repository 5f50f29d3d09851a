"""language_model.yaml on Shakespeare's plays: validation perplexity before and after training under each strategy."""

from argparse import Namespace

from benchmarks import harness

REPEATS = 1
BEFORE = "before training"


def run(options: Namespace) -> None:
    if not (text := options.data_dir / "shakespeare").is_dir():
        raise harness.BenchmarkError(f"{text} is missing. Put a text file there, or change --data_dir.")
    job = ("--config", harness.ROOT / "configs" / "language_model.yaml", "--data.data_dir", text)
    contenders = {BEFORE: [harness.lightning_app(options, "validate", *job)]}
    for strategy in ("ddp", "fsdp", "pipeline"):
        layout = ("--trainer.strategy", strategy, "--trainer.limit_train_batches", "20")
        contenders[strategy] = [harness.lightning_app(options, "fit", *job, *layout)]
    results = harness.compare(contenders, options)
    columns = {"Validation perplexity": ("Perplexity/val", ".5f"), "Whole command, s": ("command_seconds", ".0f")}
    harness.print_medians(results, columns)
