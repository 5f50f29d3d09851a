import torch
from torch import nn


class OwnNetwork(nn.Module):
    """As researchers write them: batch × time × channel in, two columns out."""

    def __init__(self, hidden=4):
        super().__init__()
        self.lstm = nn.LSTM(1, hidden, num_layers=2, batch_first=True)
        self.heads = nn.ModuleDict({"sbp": nn.Linear(hidden, 1), "dbp": nn.Linear(hidden, 1)})
        self.activation = torch.nn.functional.relu
        self.register_buffer("offset", torch.rand(2) + 100)
        self.register_buffer("scratch", torch.zeros(3), persistent=False)

    def forward(self, x):
        last = self.activation(self.lstm(x)[0][:, -1])
        return self.heads["sbp"](last) + self.offset[0], self.heads["dbp"](last) + self.offset[1]


class OneTensor(nn.Module):
    """Batch × time × channel in, (batch, 2) out."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 2)

    def forward(self, x):
        return 100 + 20 * self.linear(x)[:, -1]
