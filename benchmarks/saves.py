"""How long a save of 542 MB stalls training: an MLP of 45 million parameters, with Adam's state.

Memory is how far the fullest rank's anonymous pages rise above their peak in the steps before any save.
"""

from argparse import Namespace

from benchmarks import harness

REPEATS = 1


def run(options: Namespace) -> None:
    script = ("benchmarks.contenders.saving", options.accelerator, options.devices)
    contenders = {f"{name}, {kind}": [harness.python(*script, name, kind)] for name, kind in _LAYOUTS}
    columns = {"Stall, s": ("stall", ".2f"), "Waiting for the write, s": ("waiting", ".2f"), "MB": ("extra_mb", ".0f")}
    harness.print_medians(harness.compare(contenders, options), columns)


_LAYOUTS = [("ddp", "file"), ("fsdp", "file"), ("fsdp", "folder")]
