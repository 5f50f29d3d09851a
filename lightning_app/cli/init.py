"""``lightning-app init``."""

import argparse
from pathlib import Path

from lightning_app.console import say


def shipped_configs() -> Path:
    """The folder of configs: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def main(argv: list[str]) -> None:
    """Write the shipped configs into ./configs. Files that are already there are kept."""
    argparse.ArgumentParser(prog="lightning-app init", description=main.__doc__).parse_args(argv)
    shipped = shipped_configs()
    for source in sorted(shipped.rglob("*.yaml")):
        target = Path("configs") / source.relative_to(shipped)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with target.open("xb") as file:
                file.write(source.read_bytes())
        except FileExistsError:
            say(f"kept   {target}")
        else:
            say(f"wrote  {target}")
    say("Next: lightning-app fit --config configs/digits.yaml")
