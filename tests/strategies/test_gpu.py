"""What CPU processes cannot show: placement, NCCL, pinned memory and loss scaling."""

import lightning as L
import pytest
import torch

from lightning_app import UserError
from tests.strategies import modules as m
from tests.strategies.harness import (
    LAYOUTS,
    assert_same_weights,
    each_kind,
    each_layout,
    plainly_trained,
    trainer_for,
    weights_of,
)


def needs(gpus):
    return pytest.param(gpus, marks=pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPUs"))


pytestmark = [
    pytest.mark.gpu,
    pytest.mark.ranks,
    pytest.mark.parametrize("processes", [needs(1), needs(2)]),
    pytest.mark.parametrize("device", ["cuda"]),
]


@pytest.mark.parametrize("module_class", [m.Awkward, m.Tied, m.TwoHeads])
@pytest.mark.parametrize(("layout", "options"), [*((name, {}) for name in LAYOUTS), ("fsdp", {"cpu_offload": True})])
def test_fit_and_validate_give_the_result_of_a_cpu(processes, device, layout, options, module_class):
    torch.backends.cudnn.allow_tf32 = False
    module, expected = module_class(), plainly_trained(module_class, clip_norm=0.1)
    trainer = trainer_for(layout, processes, options, device=device, max_epochs=3, gradient_clip_val=0.1)
    trainer.fit(module, module.loader(), module.loader())
    during = trainer.callback_metrics["val"].item()
    [after] = trainer.validate(module, module.loader(), verbose=False)
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=1e-4)
    assert after["val"] == pytest.approx(during, abs=1e-5)


@each_layout
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_trains_or_is_refused(processes, device, layout, precision):
    module, trainer = m.Uneven(), trainer_for(layout, processes, device=device, max_epochs=3, precision=precision)
    if precision == "16-mixed" and layout == "pipeline":
        with pytest.raises(UserError, match="bf16-mixed"):
            trainer.fit(module, module.loader())
    else:
        trainer.fit(module, module.loader())
        assert_same_weights(weights_of(trainer), plainly_trained(m.Uneven).state_dict(), tolerance=0.02)


def test_offloaded_shards_are_in_pinned_host_memory(processes, device):
    class Check(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            self.pinned = [parameter.to_local().is_pinned() for parameter in module.parameters()]

    module, check = m.Base(), Check()
    options = {"device": device, "max_steps": 1, "callbacks": [check]}
    trainer_for("fsdp", processes, {"cpu_offload": True}, **options).fit(module, module.loader())
    assert check.pinned and all(check.pinned)


@each_kind
def test_a_checkpoint_moves_between_layouts(processes, device, sharded):
    for epoch, layout in enumerate(LAYOUTS, 1):
        module = m.Base()
        trainer = trainer_for(layout, processes, {"sharded_checkpoints": sharded}, device=device, max_epochs=epoch)
        trainer.fit(module, module.loader(), ckpt_path=f"{epoch - 1}.ckpt" if epoch > 1 else None)
        trainer.save_checkpoint(f"{epoch}.ckpt")
    assert_same_weights(weights_of(trainer), plainly_trained(m.Base).state_dict(), tolerance=1e-4)
