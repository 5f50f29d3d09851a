"""A multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from lightning_app.errors import UserError


class MLP(nn.Module):
    """Linear layers with a ReLU between each two. An input with more dimensions, such as an image, is flattened.

    Args:
        sizes: The width of the input, of each hidden layer and of the output.
    """

    def __init__(self, sizes: Sequence[int] = (16, 32, 1)) -> None:
        super().__init__()
        if len(sizes) < 2 or min(sizes) < 1:
            raise UserError(f"sizes is {list(sizes)}, but an MLP needs two or more positive widths, as in [16, 32, 1].")
        self.init_args = {"sizes": list(sizes)}
        self.layers = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(sizes))

    def forward(self, rows: Tensor) -> Tensor:
        first, *others = self.layers
        x = first(rows.flatten(1))
        for layer in others:
            x = layer(x.relu())
        return x
