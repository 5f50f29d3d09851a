"""Each rule of ``SplitTensor`` against plain torch, in values and gradients, on seeded random shapes."""

import random

import pytest
import torch
import torch.nn.functional as F

from lightning_app.parallel.group import Group
from lightning_app.parallel.tensor import split_rules
from lightning_app.parallel.tensor.axis import Axis, Mode
from lightning_app.parallel.tensor.split_tensor import SplitTensor
from lightning_app.parallel.trees import tensors_in
from tests.strategies.harness import init_process_group, on_ranks

sdpa = F.scaled_dot_product_attention


def written_through_a_view(x, y):
    x = x * 1
    x[..., 1:].mul_(2)
    x[:, 0] = 3
    return x * y


def written_in_place(x, y):
    x = x * 1
    total = x.sum()
    x += y
    return x.cumsum(1) * total


UNARY = "neg square abs exp erf sigmoid tanh relu float double contiguous clone"
BINARY = "add sub mul maximum minimum"
# Each takes x, of four dimensions and split in any, and y, which is whole and has the same shape.
OPERATIONS = [
    *(lambda x, y, name=name: getattr(x, name)() for name in UNARY.split()),
    *(lambda x, y, name=name: getattr(torch, name)(y[:1, :, :1], x) for name in BINARY.split()),
    *(lambda x, y, f=f: f(x) for f in (F.gelu, F.silu, F.mish, F.elu, F.leaky_relu, F.softplus, F.hardswish)),
    lambda x, y: 1 - 2 / (x * x + 1).sqrt().rsqrt().log().add(9) + x**2 / (y.abs() + 1),
    lambda x, y: torch.where(y > 0, x, y).masked_fill(y[0] > 1, 0).clamp(-1, 1).clamp_min(-0.5).clamp_max(0.5),
    lambda x, y: x.addcmul(x, y).lerp(y, 0.3).to(torch.float64).type_as(y) + y.type_as(x),
    lambda x, y: (x[0], x[:, None, ..., :], x[..., 1:], x[:, :, :100], x[..., -1], x[y > 0]),
    lambda x, y: (x.transpose(1, 3), x.permute(2, 0, 3, 1), x.movedim(0, 2), x.mT, x.unsqueeze(2).squeeze()),
    lambda x, y: (x.select(1, 1), x.narrow(2, 0, 2), x.unbind(0), x.chunk(2, -1), x.split(2, 1)),
    lambda x, y: (x.flatten(0, 1), x.flatten(2), x.reshape(len(x), -1), x.view(-1), x.view_as(y), y.reshape_as(x)),
    lambda x, y: [x.unflatten(-1, shape) for shape in ((1, -1), (2, -1), (-1, 2), (3, -1, 2)) if x.shape[-1] % 12 == 0],
    lambda x, y: [x.index_select(at, torch.tensor([0, x.shape[at] - 1, 0])) for at in range(4)],
    lambda x, y: [f(x, at) for at in range(4) for f in (torch.softmax, torch.log_softmax, torch.logsumexp, torch.amax)],
    lambda x, y: (x.sum((0, 3)), x.mean(1, keepdim=True), x.var(2), x.var(True), x.sum()),
    lambda x, y: [f([x, y, x], at) for at in range(-4, 4) for f in (torch.cat, torch.stack)],
    lambda x, y: (x @ y.mT, y.mT @ x, x @ y[0, 0].T, torch.bmm(x[0], y[0].mT), x @ y[0, 0, 0]),
    lambda x, y: (torch.einsum("bhtd,bhsd->bhts", x, y), torch.einsum("bhtd,td->hb", x, y[0, 0])),
    lambda x, y: (
        F.layer_norm(x, x.shape[-1:], y[0, 0, 0], y[0, 0, 1]),
        F.rms_norm(x, x.shape[-2:]),
        F.linear(x, y[0, 0]),
    ),
    lambda x, y: (
        x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
        x.repeat_interleave(2, 1),
        F.dropout(x, 0.5, False),
    ),
    lambda x, y: (
        sdpa(x, y, x),
        sdpa(x, x, y, y[..., :1]),
        sdpa(x, y[:, :1], y[:, :1], is_causal=True, enable_gqa=True),
    ),
    lambda x, y: [
        F.cross_entropy(x, y.argmax(1), ignore_index=1, reduction=reduction, label_smoothing=smoothing)
        for reduction in ("none", "mean", "sum")
        for smoothing in (0.0, 0.1)
    ],
    written_through_a_view,
    written_in_place,
]


@on_ranks(2, 3)
def test_values_and_gradients_are_those_of_the_whole_tensor(processes):
    init_process_group(processes)
    axis, draw, applied = Axis(Group.world()), random.Random(0), set()

    def noting(name, rule):
        return lambda call: (result := rule(call), result is None or applied.add(rule))[0]

    with pytest.MonkeyPatch.context() as patch, axis.in_mode(Mode(keeps_split=True)):
        rules = set(split_rules.RULES.values())
        patch.setattr(split_rules, "RULES", {name: noting(name, rule) for name, rule in split_rules.RULES.items()})
        for number, operation in enumerate(OPERATIONS):
            for at, length in ((at, n) for at in range(-4, 0) for n in (processes, 5, 12)):
                shape = [draw.choice([2, 3, 4]) for _ in range(4)]
                shape[at] = length
                torch.manual_seed(number)
                x, y = torch.randn(2, *shape, dtype=torch.float64).unbind()
                results = []
                for is_split in (True, False):
                    leaves = x.clone().requires_grad_(), y.clone().requires_grad_()
                    first = (
                        SplitTensor.of(axis.scatter(leaves[0], at), axis, at, length, "x") if is_split else leaves[0]
                    )
                    outputs = tensors_in(operation(first, leaves[1])) or [first]
                    shapes = [output.shape for output in outputs]
                    outputs = [one.whole() if isinstance(one, SplitTensor) else one for one in outputs]
                    loss = sum((one * torch.arange(one.numel()).sin().view(one.shape)).sum() for one in outputs)
                    results.append((shapes, outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)))
                torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, msg=f"{number}, {shape}, {at}: {{}}".format)
    assert applied == rules
