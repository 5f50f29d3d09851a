"""Tensor parallelism, beside a plain loop in one process."""

from collections import Counter
from contextlib import redirect_stdout
from functools import partial, partialmethod
from io import StringIO

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_app import UserError
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.tensor import layers, split_rules
from lightning_app.parallel.tensor.axis import Axis
from lightning_app.strategies import DDPStrategy, PipelineStrategy
from tests.strategies import modules as m
from tests.strategies import transformers_zoo as zoo
from tests.strategies.harness import (
    assert_same_weights,
    folder_first,
    on_ranks,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)
from tests.strategies.test_compile import Graphs

SLOW = pytest.mark.slow
MODELS = [zoo.Llama, zoo.Gemma, zoo.GPT2, zoo.Packed, m.Base]
MODELS += [
    pytest.param(kind, marks=SLOW)
    for kind in (zoo.EagerLlama, zoo.Qwen, zoo.Bert, zoo.T5, zoo.ViT, zoo.Lora, zoo.Fused, zoo.Encoder)
]


def fit(kind, layout, processes, options=None, epochs=1, path=None, **settings):
    module = kind()
    trainer = trainer_for(layout, processes, {"tensor_parallel": 2, **(options or {})}, max_epochs=epochs, **settings)
    with redirect_stdout(StringIO()) as said:
        trainer.fit(module, module.loader(), ckpt_path=path)
    return trainer, trainer.strategy.broadcast(" ".join(said.getvalue().split()))


def fit_and_compare(kind, layout, processes, options=None, epochs=1, **settings):
    trainer, said = fit(kind, layout, processes, options, epochs, **settings)
    expected = plainly_trained(kind, epochs, clip_norm=settings.get("gradient_clip_val"))
    assert_same_weights(weights_of(trainer), expected.state_dict())
    return said


@on_ranks(2)
@pytest.mark.parametrize("is_large", [False, True], ids=["small", "sequence and logits split"])
@pytest.mark.parametrize("kind", MODELS)
def test_any_transformer_is_split_and_trains_as_in_one_process(processes, kind, is_large):
    with pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr(layers, "LONG", 0)
            patch.setattr(ShardScope, "smallest", 0)
        said = fit_and_compare(kind, "ddp", processes, gradient_clip_val=0.5)
    assert "by columns" in said and "by rows" in said and "gathered" not in said and "split form" not in said
    assert ("k_proj whole the ranks cannot divide its 1 key" in said) == (kind is zoo.Gemma)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_with_recomputation_of_a_model_that_fills_a_cache(processes, layout):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "LONG", 0)
        fit_and_compare(zoo.Llama, layout, processes, {"activation_checkpointing": True})


@SLOW
@on_ranks(4)
@pytest.mark.parametrize(("layout", "kind"), [("ddp", zoo.Bert), ("fsdp", zoo.GPT2), ("pipeline", zoo.Llama)])
def test_it_composes(processes, layout, kind):
    fit_and_compare(kind, layout, processes, gradient_clip_val=0.5)


@SLOW
@on_ranks(8)
@pytest.mark.exhaustive
@pytest.mark.parametrize("limit", [None, 0.3])
def test_two_stages_of_two_shards_of_two_tensor_ranks(processes, limit):
    fit_and_compare(zoo.Long, "pipeline", processes, {"stages": 2, "shard_size": 2}, 5, gradient_clip_val=limit)


@on_ranks(2)
def test_a_layer_costs_two_all_reduces_in_each_pass_and_no_logits_are_gathered(processes):
    class Notes(L.Callback):
        def on_train_batch_start(self, *args):
            seen.append(Counter())

        on_before_backward = on_train_batch_start

    def counted(axis, name, original, *args):
        seen[-1][name, args[-1].shape[-1]] += 1
        return original(axis, *args)

    seen = [Counter()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardScope, "smallest", 0)
        for name in ("_add_up", "_concatenate"):
            patch.setattr(Axis, name, partialmethod(counted, name, getattr(Axis, name)))
        fit(zoo.Llama, "ddp", processes, callbacks=[Notes()])
    # Besides those of the two layers: the embedding and four numbers a token, and then the head.
    assert seen[-2:] == [{("_add_up", 16): 5, ("_concatenate", 1): 1}, {("_add_up", 16): 5}]


@on_ranks(2)
def test_dropout_differs_between_the_parts_and_is_alike_outside_them(processes):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

        def forward(self, x):
            inner = F.dropout(self.up(x), 0.5)
            output = F.dropout(self.down(inner), 0.5)
            masks.extend([(inner == 0, output == 0)] if (inner == 0).any() else [])
            return x + output

    masks = []
    trainer, _ = fit(
        type("Job", (m.Base,), {"build": lambda _: nn.Sequential(nn.Linear(6, 8), Block(), Block())}), "ddp", 2
    )
    (inner, outer), (later, _) = masks[:2]
    assert not inner[:, :32].equal(inner[:, 32:]) and not inner.equal(later) and 0.4 < inner.float().mean() < 0.6
    assert trainer.strategy.broadcast(outer).equal(outer)


@on_ranks(2)
def test_a_split_that_computes_wrongly_is_found_and_left_whole(processes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(split_rules.RULES, "softmax", lambda call: call.first.like(call.first.softmax(-2)))
        said = fit_and_compare(zoo.Fused, "ddp", processes)
    assert "qkv whole its split form gives other outputs" in said and "gated by columns" in said


@on_ranks(2)
@folder_first
def test_checkpoints_move_between_layouts_and_resume_bit_for_bit(processes, sharded):
    class Job(zoo.Bert):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3, foreach=True)

    legs = [("ddp", 2), ("ddp", 2), ("fsdp", 1), ("fsdp", 2), ("pipeline", 1), ("ddp", 2)]
    for epoch, (layout, degree) in enumerate(legs, 1):
        options = {"sharded_checkpoints": sharded, "tensor_parallel": degree}
        trainer, _ = fit(
            Job, layout, processes, options, epoch, f"{epoch - 1}.ckpt" if epoch > 1 else None, gradient_clip_val=0.5
        )
        trainer.save_checkpoint(f"{epoch}.ckpt")
        if epoch == 2:
            unbroken, _ = fit(Job, layout, processes, options, 2, gradient_clip_val=0.5)
            assert_same_weights(weights_of(trainer), weights_of(unbroken), tolerance=0)
    assert_same_weights(weights_of(trainer), plainly_trained(Job, len(legs), clip_norm=0.5).state_dict())


@SLOW
@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_equal_blocks_compile_once(processes, layout):
    backend, kind = Graphs(), type("Job", (zoo.Llama,), {"rows": 32, "options": {"use_cache": False}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        fit_and_compare(kind, layout, processes, {"compile": True})
    assert (backend.graphs, backend.calls) == (1, 2 * 3)


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "device"), [("ddp", "cpu"), ("fsdp", "cpu"), ("ddp", "pretend"), ("fsdp", "pretend")]
)
def test_in_bfloat16(processes, layout, device):
    precision = L.pytorch.plugins.MixedPrecision("bf16-mixed", device)
    trainer, said = fit(zoo.Llama, layout, processes, plugins=precision, device=device)
    stock_trainer(max_epochs=1, precision="bf16-mixed").fit(expected := zoo.Llama(), expected.loader())
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=2e-3)
    assert "q_proj by columns" in said


@on_ranks(2)
def test_a_degree_that_does_not_divide_the_heads_and_a_model_with_nothing_to_split(processes):
    options = {"hidden_size": 12, "num_attention_heads": 3}
    with pytest.raises(
        UserError, match=r"does not divide the 3 attention heads of net.model.layers.0. Choose from: 1, 3,"
    ):
        fit(type("Job", (zoo.Llama,), {"options": options}), "ddp", processes)
    with pytest.raises(UserError, match="finds nothing to split"):
        fit(type("Job", (m.Base,), {"build": lambda _: nn.Linear(6, 3)}), "ddp", processes)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (DDPStrategy(tensor_parallel=4), "does not divide the 6 processes. Choose from: 1, 2, 3, 6"),
        (PipelineStrategy(stages=2, tensor_parallel=2), "the 3 processes of each of the 2 stages. Choose from: 1, 3"),
    ],
)
def test_a_degree_that_does_not_divide_the_processes(strategy, message):
    with pytest.raises(UserError, match=message):
        strategy.choose_layout().on(6)
