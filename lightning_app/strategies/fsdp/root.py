"""The outermost FSDP unit, which lets a step use the module's weights in any way that it could on one device."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial
from torch.overrides import TorchFunctionMode

from lightning_app.strategies.rows import map_tensors


class Root(nn.Module):
    """Runs any function of ``module`` as its own forward pass.

    FSDP gathers weights in forward hooks. With the whole step inside one forward, the step may call ``self(x)`` or
    any submodule. The module is not its own root, since ``self(x)`` would then enter the root a second time.
    """

    def __init__(self, module: LightningModule, device: torch.device) -> None:
        super().__init__()
        self.module = module
        self.running = False
        self.gathering = _GatherOnUse(device)
        # Calls from outside a step, such as the model summary's or the user's after fit, need the root as well.
        vars(module).update(forward=partial(self.run, module.forward), _fsdp_root=self)

    @staticmethod
    def of(module: LightningModule) -> "Root | None":
        """The root from an earlier run, if ``module`` is sharded already."""
        return vars(module).get("_fsdp_root")

    def watch(self, units: Sequence[nn.Module]) -> None:
        """Keep ``_GatherOnUse`` out of the hooks that ``fully_shard`` has put on ``units``."""
        pause, resume = partial(self.gathering.pause, True), partial(self.gathering.pause, False)
        for unit in units:
            unit.register_forward_pre_hook(pause, prepend=True)
            unit.register_forward_pre_hook(resume)
            unit.register_forward_hook(pause, prepend=True)
            unit.register_forward_hook(resume)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.running:
            return function(*args, **kwargs)
        self.running = True
        try:
            with warnings.catch_warnings():
                # It warns of in-place changes to such an output; an LSTM's always is one.
                warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
                return self(partial(function, *args, **kwargs))
        finally:
            self.running = False
            if not torch.is_grad_enabled():
                self.reshard_all()

    def forward(self, function: Callable[[], Any]) -> Any:
        with self.gathering:
            return function()

    def reshard_all(self) -> None:
        """Free gathered weights that no backward pass will free."""
        for unit in self.modules():
            if isinstance(unit, torch.distributed.fsdp.FSDPModule):
                unit.reshard()


class _GatherOnUse(TorchFunctionMode):
    """Gathers a weight that is used while its unit is not running, as in ``x @ self.embedding.weight.T``."""

    _ABOUT = ("size", "dim", "numel", "is_floating_point", "__hash__", "__len__", "__set__", "requires_grad_")
    _VIEWS = (Tensor.T, Tensor.mT, Tensor.data)

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.paused = device, False

    def pause(self, paused: bool, *hook_arguments: Any) -> None:
        self.paused = paused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        reads_values = (
            any(func.__self__ is view for view in self._VIEWS) if name == "__get__" else name not in self._ABOUT
        )
        if not self.paused and reads_values:
            args, kwargs = map_tensors(self._whole, (args, kwargs))
        return func(*args, **kwargs)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        # Each rank's gradient is for its own rows. A sum and a division, since gloo has no averaging reduction.
        mesh = tensor.device_mesh
        whole = tensor.full_tensor(grad_placements=[Partial()] * mesh.ndim)
        if whole.requires_grad:
            whole.register_hook(lambda gradient: gradient / mesh.size())
        return whole.to(self.device)
