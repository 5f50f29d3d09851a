"""LeNet-5 (LeCun et al., 1998), with ReLU in place of tanh."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LeNet5(nn.Module):
    """Maps images of shape (batch, 1, 32, 32) to one logit for each class.

    Args:
        classes: Number of classes.
    """

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.init_args = {"classes": classes}
        self.conv1 = GreyImageConv2d(1, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.conv3 = WholeImageConv2d(16, 120, 5)
        self.fc1 = nn.Linear(120, 84)
        self.fc2 = nn.Linear(84, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = _pool(self.conv1(images).relu_(), channels=6)  # 6 × 14 × 14
        x = _pool(self.conv2(x).relu_(), channels=16)  # 16 × 5 × 5
        x = F.relu(self.conv3(x)).flatten(1)  # 120
        return self.fc2(F.relu(self.fc1(x)))


def _pool(x: Tensor, channels: int) -> Tensor:
    """2×2 average pooling. With so few channels, a CPU does it faster as a convolution than by ``avg_pool2d``."""
    return F.conv2d(x, x.new_full((channels, 1, 2, 2), 0.25), stride=2, groups=channels)


class GreyImageConv2d(nn.Conv2d):
    """A convolution of one channel that runs channels-last, and so makes the following ones run that way too.

    Only the activations change their layout. The weights stay contiguous, as FSDP needs.
    """

    def forward(self, images: Tensor) -> Tensor:
        # Going through this view gives the gradient the weight's own strides, without which DDP warns.
        weight = self.weight.squeeze(1).unsqueeze(1)
        return F.conv2d(images.to(memory_format=torch.channels_last), weight, self.bias)


class WholeImageConv2d(nn.Conv2d):
    """A convolution whose kernel is as large as its input. That is a matrix product, at a third of the cost."""

    def forward(self, images: Tensor) -> Tensor:
        return F.linear(images.flatten(1), self.weight.flatten(1), self.bias).unflatten(1, (-1, 1, 1))
