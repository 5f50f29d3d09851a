"""Building any module with fake weights."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel.sharding.spilling import reporting_parameters
from lightning_app.planner.fake import FakeMode, Shape

Module = TypeVar("Module", bound=nn.Module)


@contextmanager
def without_weights(fake: FakeMode) -> Iterator[None]:
    """Each parameter that the block makes is fake, so its initialisation is skipped."""

    def empty(parameter: Tensor) -> None:
        if parameter.is_cpu and _has_values(parameter, fake):
            parameter.data = fake.empty(Shape.of(parameter))

    with ExitStack() as stack:
        if find_spec("transformers"):
            stack.enter_context(_from_config_alone())
        stack.enter_context(reporting_parameters(empty))
        stack.enter_context(fake)
        yield


def own_copy(module: Module, fake: FakeMode) -> Module:
    """``module``, or a fake copy if it has weights that were made beforehand, which must stay as they are."""
    real = [parameter for parameter in module.parameters() if not parameter.is_meta and _has_values(parameter, fake)]
    if not real:
        return module
    try:
        return copy.deepcopy(module, {id(parameter): _fake_like(parameter, fake) for parameter in real})
    except Exception as error:
        raise UserError(
            f"The module has weights that were made before plan was called, and it cannot be copied: {error}. Make the "
            "whole module inside the function that you give to plan."
        ) from error


def fill_meta_tensors(module: nn.Module, fake: FakeMode) -> None:
    """As a checkpoint would."""
    filled: dict[Tensor, Tensor] = {}
    for layer in module.modules():
        for name, tensor in (*layer.named_parameters("", False, False), *layer.named_buffers("", False, False)):
            if tensor.is_meta:
                setattr(layer, name, filled.setdefault(tensor, _fake_like(tensor, fake)))


def _has_values(parameter: Tensor, fake: FakeMode) -> bool:
    return parameter.layout == torch.strided and not nn.parameter.is_lazy(parameter) and not fake.is_unknown(parameter)


def _fake_like(tensor: Tensor, fake: FakeMode) -> Tensor:
    values = fake.empty(Shape.of(tensor))
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


@contextmanager
def _from_config_alone() -> Iterator[None]:
    """Hugging Face's ``from_pretrained`` neither downloads nor reads any weights."""
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import logging

    original = inspect.getattr_static(PreTrainedModel, "from_pretrained")

    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name, config = pretrained_model_name_or_path, options.pop("config", None)
        if not isinstance(config, PreTrainedConfig):
            config, options = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **options)
        if options.get("quantization_config") or getattr(config, "quantization_config", None):
            raise UserError(f"{name} is quantized, and plan cannot count such weights. Plan for the unquantized model.")
        options = {key: value for key, value in options.items() if key not in ("device_map", "state_dict")}
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # It would report every weight as missing.
        try:
            model = original.__func__(cls, None, *args, config=config, state_dict={}, **options)
        finally:
            logging.set_verbosity(verbosity)
        model.name_or_path = model.config.name_or_path = str(name)
        return model

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]
