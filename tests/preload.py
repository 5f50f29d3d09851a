"""What the server of tests/ranks.py imports before it forks the ranks. It must compute nothing."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from lightning_app.processes.tuning import quick_imports
from tests.shortcuts import remember_entry_points

ROOT = Path(__file__).parents[1]
# Lightning comes first. It has torch look for GPUs without starting CUDA, which a forked rank could not use.
LIBRARIES = """
    lightning hypothesis peft pytest s3fs sklearn.ensemble torch._dynamo torch.distributed.checkpoint
    torch.distributed.tensor._ops torch.utils.tensorboard torchvision.models transformers.models.bert.modeling_bert
    transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama
"""
OURS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sorted(ROOT.glob("lightning_app/*/[!_]*.py"))
]

with quick_imports():
    for name in LIBRARIES.split() + OURS:
        with suppress(ImportError):  # The tests for GPUs need none of the optional packages.
            import_module(name)
    remember_entry_points()
