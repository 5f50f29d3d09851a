"""What the server of tests/ranks.py imports before it forks the ranks. It must compute nothing."""

import gc
from contextlib import suppress
from importlib import import_module

# Lightning comes first. It has torch look for GPUs without starting CUDA, which a forked rank could not use.
MODULES = """
    lightning peft pytest torch._dynamo torch.distributed.checkpoint torch.distributed.tensor._ops torchvision.models
    transformers.models.bert.modeling_bert transformers.models.gpt2.modeling_gpt2
    transformers.models.llama.modeling_llama lightning_app.callbacks.last_checkpoint lightning_app.strategies.ddp
    lightning_app.strategies.fsdp lightning_app.strategies.pipeline
"""

gc.disable()
for name in MODULES.split():
    with suppress(ModuleNotFoundError):  # The tests for GPUs need none of the optional packages.
        import_module(name)
gc.freeze()
gc.enable()
