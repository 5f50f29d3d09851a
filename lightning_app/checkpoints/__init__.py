"""The one checkpoint format: an ordinary Lightning file, or the same contents as a folder of shards."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.checkpoints.folder import InFolder, fill, load_whole, write_folder
    from lightning_app.checkpoints.io import SafeCheckpointIO, plain_checkpoint
    from lightning_app.checkpoints.pretrained import load_pretrained
    from lightning_app.checkpoints.reading import FORMAT, KEY, read_checkpoint, read_weights

__all__ = [
    "FORMAT",
    "KEY",
    "InFolder",
    "SafeCheckpointIO",
    "fill",
    "load_pretrained",
    "load_whole",
    "plain_checkpoint",
    "read_checkpoint",
    "read_weights",
    "write_folder",
]
__getattr__ = lazy_exports(
    __name__,
    dict.fromkeys(("InFolder", "fill", "load_whole", "write_folder"), "folder")
    | dict.fromkeys(("SafeCheckpointIO", "plain_checkpoint"), "io")
    | {"load_pretrained": "pretrained"}
    | dict.fromkeys(("FORMAT", "KEY", "read_checkpoint", "read_weights"), "reading"),
)
