"""Each operation on a divided tensor gives the values and the gradients that torch gives for the whole tensor."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lightning_app import UserError
from lightning_app.parallel.batch import shard_rules, shard_views
from lightning_app.parallel.batch.batch_shard import BatchCollectives, BatchShard
from lightning_app.parallel.batch.rows import Rows, ShardScope, own_rows
from lightning_app.parallel.group import Group
from tests.strategies.harness import init_process_group, on_ranks

V = 6


def positive(x):
    return x.square() + 0.1


UNARY = "neg square abs exp expm1 sigmoid tanh relu nan_to_num isnan isfinite zeros_like ones_like"
BINARY = "add sub mul div maximum minimum eq ne lt le gt ge"
LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)

# x is (B, T, V) and divided. t has that shape, y holds classes, m is a mask of (B, T), and w is a weight of (V, V).
STAY_DIVIDED = {
    **{name: lambda a, name=name: getattr(torch, name)(a.x) for name in UNARY.split()},
    **{name: lambda a, name=name: getattr(positive(a.x), name)() for name in ("sqrt", "rsqrt", "log", "log1p", "log2")},
    **{
        f"{name} {kind}": lambda a, name=name, other=other: getattr(torch, name)(a.x, other(a))
        for name in BINARY.split()
        for kind, other in {
            "whole": lambda a: a.t,
            "weight": lambda a: a.w[0],
            "one row": lambda a: a.t[:1],
            "divided": lambda a: a.x.sigmoid(),
        }.items()
    },
    "operators": lambda a: (1 - a.x) * 2 / positive(a.x) + 3 / positive(a.x) + 2**a.x - positive(-a.x) ** a.w[0],
    "comparisons": lambda a: torch.where(a.x > 0, a.x, a.t) + (a.x == a.t) + a.x.masked_fill(a.m[..., None], 2.0),
    "activations": lambda a: F.gelu(a.x) + F.silu(a.x) + F.softplus(a.x) + F.logsigmoid(a.x) + F.relu(a.x),
    "clamps": lambda a: a.x.clamp(-1, 1) + a.x.clip(max=a.t) + a.x.clamp_min(0) + a.x.clamp_max(0),
    "softmax": lambda a: a.x.softmax(1) + F.softmax(a.x, dim=-1) + F.log_softmax(a.x, 2) + F.normalize(a.x, dim=-1),
    "reductions": lambda a: a.x.logsumexp(-1) + a.x.amax(dim=2) + a.x.argmax(-1) + a.x.max(-1).values + a.x.sum(2),
    "topk": lambda a: a.x.topk(2).values + a.x.topk(k=2, dim=2)[1] + a.x.mean((1, 2), keepdim=True),
    "sums": lambda a: a.x.sum() + a.x.mean() + a.x.sum(0) + a.x.mean((0, 1), True)[0] + torch.sum(a.x, dim=[-3, 2])[0],
    "centred": lambda a: (a.x - a.x.mean(0)).square().sum() / len(a.x),
    "gather": lambda a: a.x.log_softmax(-1).gather(-1, a.y[..., None]).squeeze(-1) * a.m,
    "mask": lambda a: F.cross_entropy(a.x[a.m], a.y[a.m], reduction="sum") + a.x[a.m[:, 0]].sum(),
    "linear": lambda a: F.linear(a.x, a.w, a.w[0]) + a.x @ a.w,
    "slices": lambda a: (
        a.x[:, 1:, ::2].sum(1) + a.x[:, -1, :3] + a.x[..., 0:3][:, None, 0].squeeze(1) + a.x[:][...].sum()
    ),
    "reshapes": lambda a: a.x.view(-1, V).exp().view(a.x.shape) + a.x.flatten(1).unflatten(1, (-1, V)),
    "transposes": lambda a: a.x.transpose(1, 2).contiguous().flatten() + a.x.permute(0, 2, 1).reshape(-1),
    "copies": lambda a: a.x.clone() + a.x.detach() + a.x.float().double() + a.x.new_ones(V) + a.t.type_as(a.x),
    "shifted": lambda a: F.cross_entropy(a.x[:, :-1].reshape(-1, V), a.y[:, 1:].reshape(-1)),
    "dice": lambda a: (a.x.softmax(-1) * F.one_hot(a.y, V)).sum((0, 1)) / a.x.softmax(-1).sum((0, 1)),
    "recomputed": lambda a: checkpoint(lambda x: x.exp().sum().sqrt(), a.x, use_reentrant=False),
    **{
        f"{name} {reduction}": partial(loss, reduction=reduction)
        for reduction in ("none", "sum", "mean")
        for name, loss in {
            **{loss.__name__: lambda a, loss=loss, **k: loss(a.x, a.t, **k) + loss(a.t, a.x, **k) for loss in LOSSES},
            "classes": lambda a, **k: F.cross_entropy(
                a.x.transpose(1, 2), a.y, a.w[0].detach().exp(), ignore_index=0, label_smoothing=0.1, **k
            ),
            "probabilities": lambda a, **k: F.cross_entropy(a.x.mT.contiguous(), a.t.mT.softmax(1), **k),
            "nll": lambda a, **k: F.nll_loss(a.x.flatten(0, 1), a.y.masked_fill(a.m, -100).flatten(), **k),
            "bce": lambda a, **k: F.binary_cross_entropy(
                a.x.sigmoid(), a.t.detach().sigmoid(), a.t.detach().abs(), **k
            ),
            "logits": lambda a, **k: F.binary_cross_entropy_with_logits(
                a.x, a.t.sigmoid(), pos_weight=a.w[0].detach().exp(), **k
            ),
            "kl": lambda a, reduction: F.kl_div(
                a.x.log_softmax(-1), a.t.softmax(-1), reduction=reduction.replace("mean", "batchmean")
            ),
        }.items()
    },
}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class Tagged(torch.Tensor):
    pass


def write_through_a_view(a):
    x = a.x * 2
    early, view = x.sum(), x[:, 1:]
    view *= a.w[0].detach()
    x[0] = 1
    x[:, 0].add_(a.t[:, 0])
    return x.exp().sum() + view.square().sum() + early


def change_shape_in_place(a):
    x = a.x * 2
    return x.transpose_(0, 1).unsqueeze_(1).softmax(0) * a.t[0, 0]


def hook(a):
    x = a.x * 2
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3) + gradient.mean(0))
    return x.tanh() * a.t + x[:, :1]


def set_data(a):
    x, kept = a.x * 2, torch.zeros(0, dtype=torch.float64)
    kept.data, x.data = a.x.detach(), x.data.clamp(-1, 1)
    return x * x * kept


def perturb(a):
    if torch.is_inference_mode_enabled():
        return a.x.clone() + a.x.detach().exp()
    change = torch.zeros_like(a.x, requires_grad=True)
    (a.x.detach() + change).exp().sum().backward()
    return a.x + change.grad


OTHERS = {
    "order in memory": lambda a: a.x.transpose(1, 2).sigmoid().float().clone().transpose(1, 2).view(-1, V).double(),
    "vmap": lambda a: torch.vmap(lambda row: (row * a.x).sum())(a.w),
    "shared": lambda a: a.x * a.x.detach().clone().share_memory_(),
    "bytes as classes": lambda a: F.cross_entropy(a.x[:, 0], a.y[:, 0].byte(), a.w[0].detach().exp()),
    "contrastive": lambda a: a.x[:, 0] @ a.x[:, 1].T,
    "across rows": lambda a: a.x.softmax(0) + a.x.roll(1, 0) + a.x.amax(0) + a.x.max() + a.x[0] + a.x[1:].sum(),
    "numpy's names": lambda a: a.x.sum(axis=1, keepdims=True) + a.x.sum(dim=()) + torch.max(a.x, a.t),
    "more dimensions": lambda a: (
        a.x * a.t[:2, None] + a.x[:, 0].sum(1)[:, None, None] + (a.x[:, 0, :1] * a.x[:, 0, 0]).sum()
    ),
    "indices": lambda a: a.x[torch.arange(len(a.x)), 0, a.y[:, 0]] + torch.where(a.x > 0)[0].sum(),
    "own mask": lambda a: a.x[a.x > 0].sum() + a.x.gather(0, a.y[..., None] * 0).sum(),
    "other shapes": lambda a: a.x.view(V, -1) * 2 + a.x.reshape(-1, len(a.x)).sum(),
    "resized": lambda a: F.interpolate(a.x, scale_factor=2, mode="linear"),
    "custom function": lambda a: Cube.apply(a.x) * a.t,
    "subclass": lambda a: (a.x * a.t.as_subclass(Tagged)).as_subclass(torch.Tensor),
    "python": lambda a: a.x * torch.tensor(a.x.tolist(), dtype=a.x.dtype) + torch.from_numpy(a.x.detach().numpy()),
    "copied": lambda a: a.x * pickle.loads(pickle.dumps(a.x.detach())) * copy.deepcopy(a.x.detach()),
    "inplace": lambda a: F.relu(a.x * 2, inplace=True) + torch.add(a.x.detach(), 1, out=torch.empty_like(a.t.detach())),
    **{one.__name__: one for one in (write_through_a_view, change_shape_in_place, hook, set_data, perturb)},
}


class Arguments:
    """Random ones. Some ranks may have no rows."""

    def __init__(self, seed, ranks):
        choose, draw = random.Random(seed), partial(torch.randn, dtype=torch.float64)
        self.counts = (0,) * ranks
        while sum(self.counts) < 2:
            self.counts = tuple(choose.randint(seed % 2, 3) for _ in range(ranks))
        torch.manual_seed(seed)
        shape = (sum(self.counts), choose.randint(2, 4))
        self.leaves = [draw(size).requires_grad_() for size in ((*shape, V), (*shape, V), (V, V))]
        (self.x, self.t, self.w), self.y, self.m = self.leaves, torch.randint(V, shape), torch.rand(shape) > 0.4

    def divide(self, smallest):
        self.scope = ShardScope(world := Group.world(), world, print)
        self.scope.open()
        self.scope.smallest, ranks = 0, BatchCollectives(self.scope, self.counts, 0)
        self.x = ranks.joined(ranks.rows_of(self.x))
        self.scope.smallest = smallest
        assert isinstance(self.x, BatchShard)
        return self


def values_and_gradients(operation, arguments):
    """The output, its gradients, and the gradients of a penalty on those."""
    output = operation(arguments)
    results = [output]
    if output.requires_grad:
        loss = (output * torch.arange(output.numel()).cos().view(output.shape)).sum()
        first = torch.autograd.grad(loss, arguments.leaves, create_graph=True, materialize_grads=True)
        penalty = sum(gradient.square().sum() for gradient in first) + loss
        results += [*first, *torch.autograd.grad(penalty, arguments.leaves, materialize_grads=True)]
    return results


def plain(tensor):
    return tensor.plain() if isinstance(tensor, BatchShard) else tensor


@on_ranks(2, 3)
@pytest.mark.parametrize("kind", ["divided", "others"])
def test_values_and_gradients_are_those_of_the_whole_tensor(processes, kind):
    init_process_group(processes)
    assert_close = partial(torch.testing.assert_close, equal_nan=True)  # A mean over no targets is NaN.
    for name, operation in (STAY_DIVIDED if kind == "divided" else OTHERS).items():
        for seed, smallest in enumerate((0, 0, 20, 10**6)):
            expected = values_and_gradients(operation, Arguments(seed, processes))
            found = values_and_gradients(operation, Arguments(seed, processes).divide(smallest))
            assert_close(list(map(plain, found)), expected, msg=partial("{} {}: {}".format, name, seed))
            with torch.inference_mode():
                found = plain(operation(Arguments(seed, processes).divide(smallest)))
            assert_close(found, expected[0], msg=partial("{} without autograd: {}".format, name))


@on_ranks(2)
def test_each_rule_is_used_and_gathers_nothing(processes):
    init_process_group(processes)
    used, gathered = set(), []

    def noting(name, rule, *args):
        result = rule(*args)
        used.update([name] * (result is not None))
        return result

    with pytest.MonkeyPatch.context() as patch:
        for table in (shard_rules.RULES, shard_views.RULES):
            for name, rule in list(table.items()):
                patch.setitem(table, name, partial(noting, name, rule))
        patch.setattr(Rows, "_announce", lambda rows: gathered.append(name))
        for name, operation in (STAY_DIVIDED | {"resized": OTHERS["resized"]}).items():  # noqa: B007
            output = operation(arguments := Arguments(1, processes).divide(0))
            if output.requires_grad:
                torch.autograd.grad(output.sum(), arguments.x, allow_unused=True)
    assert gathered == []
    assert [name for name in (*shard_rules.RULES, *shard_views.RULES) if name not in used] == []


@on_ranks(2)
def test_what_a_step_keeps_can_be_read_by_one_rank_and_nothing_else_can(processes):
    init_process_group(processes)
    whole, divided = Arguments(1, processes).x, Arguments(1, processes).divide(0)
    kept, on_one = divided.x.detach().sigmoid()[:, 0], divided.x.exp() if dist.get_rank() else None
    assert kept.rows.local().shape == own_rows(whole[:, 0], divided.counts, Group.world()).shape
    with pytest.raises(UserError, match=r"let all ranks call its \.cpu"):
        divided.x.mean() if dist.get_rank() else Group.world().barrier()
    with pytest.raises(UserError, match="Only some ranks are using"):
        (divided.x.exp() if dist.get_rank() else divided.x.tanh()).numpy(force=True)
    divided.scope.close()
    if dist.get_rank():
        torch.testing.assert_close(kept.exp().mean(), whole.sigmoid()[:, 0].exp().mean())
    with pytest.raises(UserError, match="Only some ranks are using"):
        on_one.sum() if dist.get_rank() else divided.scope.world.barrier()
