"""Operations that only CUDA has, written with ordinary ones."""

import torch
from torch import nn

_libraries = []  # A kernel is dropped with its library.


def install(name):
    def flatten_parameters(layer):
        """cuDNN's first rule: the weights move into one new buffer, and the parameters become views of it."""
        weights = layer._flat_weights
        # Like cuDNN's own kernel, this runs beneath autograd and any mode.
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
            if all(type(weight) is nn.Parameter and weight.device.type == name for weight in weights):
                buffer = torch.cat([weight.reshape(-1) for weight in weights])
                for weight, part in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
                    weight.set_(part.view_as(weight))

    nn.RNNBase.flatten_parameters = flatten_parameters
    library = torch.library.Library("aten", "IMPL")
    library.impl("lstm.input", _recurrent(torch.lstm), "AutogradPrivateUse1")
    library.impl("gru.input", _recurrent(torch.gru), "AutogradPrivateUse1")
    for kernel in (native_batch_norm, *_SYNC_BATCH_NORM):
        library.impl(kernel.__name__, kernel, "PrivateUse1")
    _libraries.append(library)


class _Move(torch.autograd.Function):
    """A real kernel needs no such copy, so it must not count as a wait in either pass."""

    @staticmethod
    def forward(ctx, tensor, device):
        ctx.device = tensor.device
        return tensor.to(device, non_blocking=True)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.device), None


def _on_host(tensor):
    return _Move.apply(tensor, "cpu")


def _recurrent(on_cpu):
    def run(inputs, state, weights, has_biases, layers, dropout, training, *options):
        states = [state] if isinstance(state, torch.Tensor) else state
        if any(tensor.device != inputs.device for tensor in (*states, *weights)):
            raise RuntimeError("Input and parameter tensors are not at the same device")
        state = _on_host(state) if isinstance(state, torch.Tensor) else list(map(_on_host, state))
        weights = list(map(_on_host, weights))
        outputs = on_cpu(_on_host(inputs), state, weights, has_biases, layers, dropout, training, *options)
        if not training and outputs[0].requires_grad:
            outputs[0].register_hook(_refuse_backward)
        return tuple(_Move.apply(output, inputs.device) for output in outputs)

    return run


def _refuse_backward(gradient):
    """cuDNN's second rule."""
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _per_channel(values, like):
    return values.view(1, -1, *[1] * (like.ndim - 2))


def _sum_per_channel(values):
    return values.sum([0, *range(2, values.ndim)])


def native_batch_norm(*arguments):
    """Its schema does not say that it writes the running statistics, so the fallback would not copy them back."""
    on_cpu = [one.cpu() if isinstance(one, torch.Tensor) else one for one in arguments]
    outputs = torch.native_batch_norm(*on_cpu)
    for statistic, updated in zip(arguments[3:5], on_cpu[3:5], strict=True):
        if statistic is not None:
            statistic.data.copy_(updated)
    return tuple(output.to(arguments[0].device) for output in outputs)


def batch_norm_stats(inputs, eps):
    variance, mean = torch.var_mean(inputs, [0, *range(2, inputs.ndim)], correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(inputs, weight, bias, mean, invstd, eps):
    return (inputs - _per_channel(mean, inputs)) * _per_channel(invstd * weight, inputs) + _per_channel(bias, inputs)


def batch_norm_backward_reduce(gradient, inputs, mean, invstd, weight, *wanted):
    plain, centred = _sum_per_channel(gradient), _sum_per_channel(gradient * (inputs - _per_channel(mean, inputs)))
    return plain, centred, centred * invstd, plain.clone()


def batch_norm_backward_elemt(gradient, inputs, mean, invstd, weight, plain, centred, counts):
    total = counts.sum()
    along = (inputs - _per_channel(mean, inputs)) * _per_channel(invstd**2 * centred / total, inputs)
    return (gradient - _per_channel(plain / total, inputs) - along) * _per_channel(invstd * weight, inputs)


_SYNC_BATCH_NORM = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)
