"""Every private name of transformers that the package relies on."""

from typing import Any


def attention_kernel(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)
