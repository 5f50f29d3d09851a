"""How long the commands take that train nothing."""

from argparse import Namespace

from benchmarks import harness


def run(options: Namespace) -> None:
    contenders = {f"`lightning-app {word}`": [harness.python("lightning_app", word)] for word in ("--help", "init")}
    seconds = harness.medians(harness.compare(contenders, options), "command_seconds")
    harness.print_targets(*((f"{name}, s", value, "at most", 1) for name, value in seconds.items()))
