"""Run benchmarks and print their results as Markdown. Progress goes to standard error."""

import argparse
import os
import pkgutil
import platform
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from benchmarks.harness import BenchmarkError, positive


def discover() -> dict[str, ModuleType]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.name != "__main__"]
    modules = {name: import_module(f"benchmarks.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "run")}


def summary(module: ModuleType) -> str:
    return (module.__doc__ or "").partition("\n")[0]


def parse(benchmarks: dict[str, ModuleType]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(benchmarks)} (default: all)")
    parser.add_argument("--accelerator", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--devices", type=positive, default=2, help="processes, one for each device (default: 2)")
    parser.add_argument("--repeats", type=positive, help="rounds to take the median of (default: 3, or 1 where slow)")
    parser.add_argument("--data_dir", type=Path, default=Path("data"), help="holds MNIST/ and other data sets")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run only contenders with such a word in their name")
    for name, module in benchmarks.items():
        group = parser.add_argument_group(name, summary(module).replace("%", "%%"))
        if hasattr(module, "add_options"):
            module.add_options(group)
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}. Choose from {', '.join(benchmarks)}.")
    options.data_dir = options.data_dir.expanduser().resolve()
    return options


def main() -> int:
    benchmarks = discover()
    options = parse(benchmarks)
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores; torch {version('torch')}, Lightning "
        f"{version('lightning')}; --accelerator {options.accelerator} --devices {options.devices}"
    )
    failed = False
    for name in options.names or benchmarks:
        module = benchmarks[name]
        repeats = options.repeats or getattr(module, "REPEATS", 3)
        print(f"\n## {name}\n\n{summary(module)} Rounds: {repeats}.\n", flush=True)
        try:
            module.run(argparse.Namespace(**vars(options) | {"repeats": repeats}))
        except BenchmarkError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
