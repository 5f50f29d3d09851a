"""Networks with no activation, small enough to follow by hand while they are spread over ranks."""

from torch import Tensor, nn


class StackedLinear(nn.Module):
    """The outline of a language model: ``emb``, a stack of ``layers``, and the head ``lm``.

    Args:
        features: Width of the input.
        width: Width of the stack.
        depth: Number of layers in the stack.
        outputs: Number of logits.
    """

    def __init__(self, features: int = 16, width: int = 32, depth: int = 2, outputs: int = 1) -> None:
        super().__init__()
        self.init_args = {"features": features, "width": width, "depth": depth, "outputs": outputs}
        self.emb = nn.Linear(features, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.lm = nn.Linear(width, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        x = self.emb(rows)
        for layer in self.layers:
            x = layer(x)
        return self.lm(x)


class TwoLinear(nn.Module):
    """Two linear layers, ``input`` and ``output``.

    Args:
        features: Width of the input.
        width: Width between the two layers.
        outputs: Number of logits.
    """

    def __init__(self, features: int = 32, width: int = 32, outputs: int = 1) -> None:
        super().__init__()
        self.init_args = {"features": features, "width": width, "outputs": outputs}
        self.input = nn.Linear(features, width)
        self.output = nn.Linear(width, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.output(self.input(rows))
