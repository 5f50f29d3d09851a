"""SmolLM2-135M-Instruct on conversations, beside TRL's SFTTrainer with the same steps and optimizer.

A run's speed is the answer tokens of its steps after the first, over their time. The sides are compared by their
fastest settings. Memory is one process's peak of anonymous pages, its imports included.
"""

import json
import random
import tempfile
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import harness
from benchmarks.contenders.chat import STEPS, Run

REPEATS = 1
OURS, TRL = "This project", "TRL"
SPEED, MEMORY = {"length": 512, "batch": 2, "steps": STEPS}, {"length": 2048, "batch": 1, "steps": 2}


def write_conversations(plays: Path, path: Path, count: int = 400) -> None:
    """Each has one to four exchanges, in which a speech answers the one before."""
    speeches = (speech for file in sorted(plays.glob("*.txt")) for speech in file.read_text().split("\n\n"))
    texts, generator = (text.strip() for text in speeches if 20 < len(text) < 600), random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * generator.randint(1, 4)
            print(json.dumps({"messages": [{"role": role, "content": next(texts)} for role in roles]}), file=file)


def run(options: Namespace) -> None:
    if not (plays := options.data_dir / "shakespeare").is_dir():
        raise harness.BenchmarkError(f"{plays} is missing. Put a text file there, or change --data_dir.")
    if find_spec("trl") is None:
        raise harness.BenchmarkError("TRL is not installed. Run pip install '.[benchmarks]'.")
    with tempfile.TemporaryDirectory() as folder:
        write_conversations(plays, chats := Path(folder, "chats.jsonl"))

        def command(side: str, processes: int, **settings: int) -> list[harness.Command]:
            job = json.dumps(Run(options.model, str(chats), options.accelerator, processes, **settings))
            module = f"benchmarks.contenders.chat_{'ours' if side == OURS else 'trl'}"
            is_launched = side == TRL and processes > 1
            return [harness.torchrun(processes, module, job) if is_launched else harness.python(module, job)]

        speed, memory = {}, {}
        for processes in dict.fromkeys((1, options.devices)):
            speed[f"{OURS}, speed, {processes} processes"] = command(OURS, processes, **SPEED)
            speed[f"{TRL}, speed, {processes} processes, packed"] = command(TRL, processes, **SPEED)
            speed[f"{TRL}, speed, {processes} processes, padded"] = command(TRL, processes, **SPEED, padded=True)
        for side in (OURS, TRL):
            memory[f"{side}, memory"] = command(side, 1, **MEMORY)
            memory[f"{side}, memory, recomputing"] = command(side, 1, **MEMORY, recompute=True)
        results = harness.compare(speed | memory, options)
    timed, sized = ({name: rounds for name, rounds in results.items() if name in part} for part in (speed, memory))
    harness.print_medians(timed, {"Answer tokens a second": ("tokens_per_second", ".0f")})
    harness.print_medians(sized, {"Peak MB": ("peak_mb", ".0f")})
    rates, peaks = harness.medians(timed, "tokens_per_second"), harness.medians(sized, "peak_mb")
    best = {side: max(rate for name, rate in rates.items() if name.startswith(side)) for side in _sides(rates)}
    losses = [harness.medians(timed, f"loss_{step}").values() for step in range(STEPS)]
    apart = 1000 * max(max(step) - min(step) for step in losses) if len(best) == 2 else None
    harness.print_targets(
        (f"The largest difference in the first {STEPS} losses, in thousandths", apart, "at most", 1),
        ("Our speed over TRL's", harness.ratio(best, OURS, TRL), "at least", 1.2),
        *(
            (f"Our {kind} over TRL's", harness.ratio(peaks, f"{OURS}, {kind}", f"{TRL}, {kind}"), "at most", 0.8)
            for kind in ("memory", "memory, recomputing")
        ),
    )


def _sides(values: dict[str, float]) -> set[str]:
    return {name.partition(",")[0] for name in values}
