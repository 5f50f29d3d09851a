"""Runs one job, in a process of its own because of the alias: python -m tests.libraries.running JOB FOLDER."""

import os
import sys
from functools import partial
from pathlib import Path

import lightning_app


def compare(name, folder, layouts):
    import lightning as L
    import torch

    from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
    from tests.libraries.jobs import JOBS

    def run(place, **layout):
        (path := Path(folder, place)).mkdir(parents=True, exist_ok=True)
        os.chdir(path)
        L.seed_everything(0, verbose=False)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        return JOBS[name][0]({"accelerator": "cpu", **quiet, **layout})

    expected = run(f"stock{os.environ['LOCAL_RANK']}", devices=1)
    for layout in layouts or ("ddp", "fsdp", "pipeline"):
        kind = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}[layout]
        found = run(layout, devices=2, strategy=kind(timeout=60))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5, msg=f"Under {layout}: {{}}".format)
        print(f"{name} matches under {layout}", flush=True)


if __name__ == "__main__":
    lightning_app.alias_pytorch_lightning()
    lightning_app.launch(partial(compare, sys.argv[1], sys.argv[2], sys.argv[3:]), 2)
