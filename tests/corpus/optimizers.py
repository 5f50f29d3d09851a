"""Optimizers that need more than a rank's own part of the weights. They use none of the package's code."""

import torch


class _Simple(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "total": 0.0})

    def step(self, closure=None):
        loss = closure and closure()
        with torch.no_grad():
            self.update(self.param_groups[0], self.trained())
        return loss

    def trained(self):
        return [p for p in self.param_groups[0]["params"] if p.grad is not None]


class SumsGradients(_Simple):
    """Its step size comes from all gradients so far, and its state is flat."""

    def update(self, group, weights):
        group["total"] += sum(p.grad.abs().sum().item() for p in weights)
        for p in weights:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p.flatten()))
            p.sub_(momentum.mul_(0.5).add_(p.grad.flatten()).view_as(p), alpha=20 / group["total"])


class ClipsLate(_Simple):
    def update(self, group, weights):
        norm = sum(float(p.grad.square().sum()) for p in weights) ** 0.5
        for p in weights:
            p.sub_(p.grad, alpha=group["lr"] * min(1, 0.5 / norm))


class ClipsAfterWarmUp(_Simple):
    def update(self, group, weights):
        group["steps"] = group.get("steps", 0) + 1
        norm = sum(float(p.grad.square().sum()) for p in weights) ** 0.5
        for p in weights:
            p.sub_(p.grad, alpha=group["lr"] * (min(1, 0.5 / norm) if group["steps"] > 1000 else 1))


class LowRank(_Simple):
    """It projects each matrix's gradient on its first one's rows, and keeps state of other shapes than the weight's."""

    def update(self, group, weights):
        for p in weights:
            state, gradient = self.state[p], p.grad.reshape(len(p), -1)
            basis = state.setdefault("basis", gradient[:2] / float(gradient[:2].norm()))
            momentum = state["momentum"] = 0.5 * state.get("momentum", 0) + gradient @ basis.T
            p.sub_((momentum @ basis).view_as(p), alpha=group["lr"])


class TrustRatio(_Simple):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.rates = {p: 0.01 * (1 + number) for number, p in enumerate(self.param_groups[0]["params"])}

    def update(self, group, weights):
        for p in weights:
            p.sub_(p.grad, alpha=self.rates[p] * (p.abs().sum().item() / p.grad.abs().sum().item()))
        self.zero_grad()


class ScalesMatrices(_Simple):
    def update(self, group, weights):
        norm = sum(float(p.grad.square().sum()) for p in weights if p.ndim > 1) ** 0.5
        for p in weights:
            p.sub_(p.grad, alpha=group["lr"] / norm if p.ndim > 1 else group["lr"])


class _Block:
    def __init__(self, weight):
        self.weight = weight


class WithHelpers(_Simple):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.blocks = list(map(_Block, self.param_groups[0]["params"]))
        self.unscaled = {id(block.weight) for block in self.blocks[1::2]}

    def update(self, group, weights):
        for p in (block.weight for block in self.blocks if block.weight.grad is not None):
            p.sub_(p.grad, alpha=group["lr"] / (1 if id(p) in self.unscaled else p.grad.abs().max().item() * 10))


class LooksAhead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state = inner, inner.state

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for p in self.inner.trained():
            p.data.copy_(self.state[p].setdefault("slow", p.data.clone()).lerp_(p.data, 0.5))
        return loss


class Perturbs(_Simple):
    """It takes the gradient at a point a little uphill."""

    def step(self, closure):
        loss, weights = closure(), self.trained()
        norm = sum(float(p.grad.square().sum()) for p in weights) ** 0.5
        moves = [0.1 * p.grad / norm for p in weights]
        for p, move in zip(weights, moves, strict=True):
            p.data.add_(move)
        closure()
        for p, move in zip(weights, moves, strict=True):
            p.data.sub_(move + 0.1 * p.grad)
        return loss
