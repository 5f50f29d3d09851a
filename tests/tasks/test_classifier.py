import copy
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_app import UserError
from lightning_app.models import MLP
from lightning_app.schedules import WarmupCosine
from lightning_app.tasks import Classifier

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator="cpu", **quiet, **options)


def loader(classes=3):
    torch.manual_seed(0)
    return DataLoader(TensorDataset(torch.randn(22, 4), torch.randint(max(classes, 2), (22,))), batch_size=8)


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_training_and_metrics_are_those_of_a_plain_loop(classes, optimizer):
    def loss(logits, labels, smoothing):
        if classes == 1:  # One logit is the second of two classes, with the first fixed at 0.
            logits = F.pad(logits, (1, 0))
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)

    batches, plain = loader(classes), MLP([4, 5, classes])
    task = Classifier(copy.deepcopy(plain), partial(optimizer, lr=0.05), label_smoothing=0.1)
    fitter = trainer(max_epochs=2)
    fitter.fit(task, batches)
    assert fitter.optimizers[0].param_groups[0]["fused"]
    stepper = optimizer(plain.parameters(), lr=0.05)
    for inputs, labels in [*batches] * 2:
        stepper.zero_grad()
        loss(plain(inputs), labels, 0.1).backward()
        stepper.step()
    torch.testing.assert_close(task.model.state_dict(), plain.state_dict())

    inputs, labels = batches.dataset.tensors
    logits = plain(inputs).detach()
    predicted = logits.argmax(1) if classes > 1 else (logits[:, 0] > 0).long()
    expected = {"Loss/test": loss(logits, labels, 0).item(), "Accuracy/test": int((predicted == labels).sum()) / 22}
    assert fitter.test(task, batches, verbose=False)[0] == pytest.approx(expected | {"Samples/test": 22}, rel=1e-5)
    assert torch.equal(torch.cat([batch["prediction"] for batch in fitter.predict(task, batches)]), predicted)


@pytest.mark.parametrize("choice", [{"fused": False}, {"foreach": True}])
def test_a_chosen_kernel_is_kept(choice):
    optimizer = Classifier(MLP(), partial(torch.optim.Adam, **choice)).configure_optimizers()
    assert not optimizer.param_groups[0]["fused"]


def test_sgd_updates_every_weight_in_bfloat16():
    task = Classifier(nn.Linear(64, 2, bias=False), partial(torch.optim.SGD, lr=1.0)).bfloat16()
    optimizer, weight = task.configure_optimizers(), task.model.weight
    weight.grad = weight.detach().clone()
    optimizer.step()
    assert not weight.any() and not optimizer.param_groups[0]["fused"]


def test_clipping_works_under_mixed_precision():
    batches, task = loader(), Classifier(MLP([4, 3]), partial(torch.optim.SGD, lr=1.0))
    before = nn.utils.parameters_to_vector(task.parameters()).detach()
    trainer(max_steps=1, precision="bf16-mixed", gradient_clip_val=0.01).fit(task, batches)
    assert (nn.utils.parameters_to_vector(task.parameters()) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_loaded_moments_follow_a_channels_last_parameter():
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 4, 2, bias=False)
    stepper = torch.optim.Adam(plain.parameters())
    plain.weight.grad = torch.randn_like(plain.weight)
    stepper.step()
    task = Classifier(copy.deepcopy(plain).to(memory_format=torch.channels_last))
    fused = task.configure_optimizers()
    state = copy.deepcopy(stepper.state_dict())
    state["param_groups"][0]["fused"] = True
    fused.load_state_dict(state)
    task.model.weight.grad = torch.empty_like(task.model.weight).copy_(plain.weight.grad)
    fused.step()
    stepper.step()
    torch.testing.assert_close(task.model.weight, plain.weight)


@pytest.mark.parametrize(
    ("interval", "options", "total"),
    [
        ("epoch", {"max_epochs": 4}, 4),
        ("epoch", {"max_steps": 7}, 3),
        ("step", {"max_epochs": 2}, 6),
        ("step", {"max_epochs": 2, "accumulate_grad_batches": 2}, 4),
        ("step", {"max_epochs": 9, "max_steps": 5}, 5),
    ],
)
def test_the_schedule_lasts_as_long_as_the_run(interval, options, total):
    fitter = trainer(**options)
    fitter.fit(Classifier(MLP([4, 3]), scheduler=WarmupCosine, scheduler_interval=interval), loader())
    assert fitter.lr_scheduler_configs[0].scheduler.total == total


def test_an_endless_run_needs_a_total():
    with pytest.raises(UserError, match="total"):
        trainer(max_epochs=-1).fit(Classifier(MLP([4, 3]), scheduler=WarmupCosine), loader())


def saved(task, path):
    fitter = trainer(max_steps=2)
    fitter.fit(task, loader())
    fitter.save_checkpoint(path)
    assert torch.load(path, weights_only=True)["global_step"] == 2
    return path


def test_a_checkpoint_made_in_python_rebuilds_the_task(tmp_path):
    torch.save(MLP([4, 6, 3]).state_dict(), tmp_path / "start.pth")
    optimizer = partial(torch.optim.SGD, lr=0.25)
    task = Classifier(MLP([4, 6, 3]), optimizer, pretrained=str(tmp_path / "start.pth"), label_smoothing=0.2)
    path = saved(task, tmp_path / "a.ckpt")
    (tmp_path / "start.pth").unlink()
    loaded = Classifier.load_from_checkpoint(path)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict())
    assert (loaded.label_smoothing, loaded.configure_optimizers().defaults["lr"]) == (0.2, 0.25)


def test_any_other_network_is_passed_in(tmp_path):
    task = Classifier(nn.Linear(4, 3), lambda parameters: torch.optim.SGD(parameters))
    path = saved(task, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match="model="):
        Classifier.load_from_checkpoint(path)
    with pytest.raises(UserError, match="another model"):
        Classifier.load_from_checkpoint(path, model=nn.Linear(4, 2))
    loaded = Classifier.load_from_checkpoint(path, model=nn.Linear(4, 3))
    torch.testing.assert_close(loaded.state_dict(), task.state_dict())
