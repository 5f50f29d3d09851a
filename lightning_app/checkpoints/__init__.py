"""The one checkpoint format: an ordinary Lightning file, or the same contents as a folder of shards."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.checkpoints.pretrained import load_pretrained
    from lightning_app.checkpoints.reading import read_weights

__all__ = ["load_pretrained", "read_weights"]
__getattr__ = lazy_exports(__name__, {"load_pretrained": "pretrained", "read_weights": "reading"})
