"""Building any module with hollow weights."""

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
from lightning_app.planner.hollow import Hollow, Shape

Module = TypeVar("Module", bound=nn.Module)


@contextmanager
def without_weights(hollow: Hollow) -> Iterator[None]:
    """Each parameter that the block makes is hollow, so its initialisation is skipped."""

    def empty(parameter: Tensor) -> None:
        if parameter.is_cpu and _has_values(parameter, hollow):
            parameter.data = hollow.empty(Shape.of(parameter))

    with ExitStack() as stack:
        if find_spec("transformers"):
            stack.enter_context(_from_config_alone())
        stack.enter_context(reporting_parameters(empty))
        stack.enter_context(hollow)
        yield


def own_copy(module: Module, hollow: Hollow) -> Module:
    """``module``, or a hollow copy if it has weights that were made beforehand, which must stay as they are."""
    real = [parameter for parameter in module.parameters() if not parameter.is_meta and _has_values(parameter, hollow)]
    if not real:
        return module
    try:
        return copy.deepcopy(module, {id(parameter): _hollow_like(parameter, hollow) for parameter in real})
    except Exception as error:
        raise UserError(
            f"The module has weights that were made before plan was called, and it cannot be copied: {error}. Make the "
            "whole module inside the function that you give to plan."
        ) from error


def fill_meta_tensors(module: nn.Module, hollow: Hollow) -> None:
    """As a checkpoint would."""
    filled: dict[Tensor, Tensor] = {}
    for layer in module.modules():
        for name, tensor in (*layer.named_parameters("", False, False), *layer.named_buffers("", False, False)):
            if tensor.is_meta:
                setattr(layer, name, filled.setdefault(tensor, _hollow_like(tensor, hollow)))


def _has_values(parameter: Tensor, hollow: Hollow) -> bool:
    return (
        parameter.layout == torch.strided and not nn.parameter.is_lazy(parameter) and not hollow.is_unknown(parameter)
    )


def _hollow_like(tensor: Tensor, hollow: Hollow) -> Tensor:
    values = hollow.empty(Shape.of(tensor))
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
