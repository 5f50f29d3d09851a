"""``lightning-app verify``."""

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from lightning_app.cli.job import JobCLI
from lightning_app.console import process_rank, say
from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.verification import verify
from lightning_app.verification.sandbox import sandboxed


class VerifyCLI(JobCLI):
    """The arguments of ``fit``, and two of its own."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--steps", type=int, default=3, help="How many optimizer steps to compare.")
        parser.add_argument(
            "--tolerance", type=float | None, help="The largest relative difference that passes. Default: by precision."
        )


@sandboxed()
def main(argv: list[str]) -> int:
    """Print the verdict, and return 0 if the layout matches one process and 1 if not."""
    cli = VerifyCLI("verify", argv)
    rewind = remember_random_state()  # A job without a seed must get the same data in both runs too.
    built = [cli.build_modules()]

    def build() -> tuple[LightningModule, LightningDataModule | None]:
        if not built:
            rewind()
        model, datamodule = built.pop() if built else cli.build_modules()
        cli.load_weights(model)
        return model, datamodule

    verdict = verify(build, steps=cli.config.steps, tolerance=cli.config.tolerance, **cli.trainer_options())
    say(str(verdict))
    # Rank 0 alone carries the status: a launcher takes another rank's failure for a crash.
    return int(not verdict.passed and process_rank() == 0)
