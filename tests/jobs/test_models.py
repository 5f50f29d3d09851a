import pytest
import torch
from torch import nn

from lightning_app.errors import UserError
from lightning_app.models import MLP, LeNet5, StackedLinear, TwoLinear


def shapes(model):
    return {name: tuple(weight.shape) for name, weight in model.named_parameters() if name.endswith("weight")}


def test_lenet_keeps_the_names_and_shapes_of_existing_weights():
    assert shapes(LeNet5()) == {
        "conv1.weight": (6, 1, 5, 5),
        "conv2.weight": (16, 6, 5, 5),
        "conv3.weight": (120, 16, 5, 5),
        "fc1.weight": (84, 120),
        "fc2.weight": (10, 84),
    }


@pytest.mark.parametrize("rows", [1, 5])
def test_lenet_computes_what_the_textbook_layers_do(rows):
    torch.manual_seed(0)
    model = LeNet5()
    plain = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    plain.load_state_dict(dict(zip(plain.state_dict(), model.state_dict().values(), strict=True)))
    images = torch.randn(rows, 1, 32, 32)
    torch.testing.assert_close(model(images), plain(images))
    for network in (model, plain):
        network(images).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        assert ours.is_contiguous()
        assert ours.grad.stride() == ours.stride()


def test_the_mlp_has_a_relu_between_its_layers_only():
    torch.manual_seed(0)
    model, rows = MLP(), torch.randn(8, 16)
    assert sum(weight.numel() for weight in model.parameters()) == 577
    torch.testing.assert_close(model(rows), model.layers[1](model.layers[0](rows).relu()))


def test_the_linear_networks_have_their_named_layers_and_no_activation():
    torch.manual_seed(0)
    stacked, two = StackedLinear(), TwoLinear()
    assert shapes(stacked) == {
        "emb.weight": (32, 16),
        "layers.0.weight": (32, 32),
        "layers.1.weight": (32, 32),
        "lm.weight": (1, 32),
    }
    assert shapes(two) == {"input.weight": (32, 32), "output.weight": (1, 32)}
    for model, rows in ((stacked, torch.randn(4, 16)), (two, torch.randn(4, 32))):
        torch.testing.assert_close(model(rows) + model(-rows), 2 * model(0 * rows))


@pytest.mark.parametrize("model", [LeNet5(3), MLP([4, 5, 6, 2]), StackedLinear(3, 4, 5, 6), TwoLinear(3, 4, 5)])
def test_init_args_rebuild_the_model(model):
    assert shapes(type(model)(**model.init_args)) == shapes(model)


@pytest.mark.parametrize("sizes", [[], [4], [4, 0, 1]])
def test_an_mlp_without_layers_is_refused(sizes):
    with pytest.raises(UserError, match="sizes is"):
        MLP(sizes)
