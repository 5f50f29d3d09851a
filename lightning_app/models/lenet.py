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
        self.conv1 = nn.Conv2d(1, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.conv3 = nn.Conv2d(16, 120, 5)
        self.fc1 = nn.Linear(120, 84)
        self.fc2 = nn.Linear(84, classes)

    def forward(self, images: Tensor) -> Tensor:
        # A channels-last input makes every convolution run channels-last. The weights stay contiguous, as FSDP needs.
        x = images.to(memory_format=torch.channels_last)
        x = F.avg_pool2d(F.relu(self.conv1(x)), 2)  # 6 × 14 × 14
        x = F.avg_pool2d(F.relu(self.conv2(x)), 2)  # 16 × 5 × 5
        x = F.relu(self.conv3(x)).flatten(1)  # 120
        return self.fc2(F.relu(self.fc1(x)))
