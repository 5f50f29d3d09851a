"""What a plan counts, and what it says where it cannot."""

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_app import UserError
from lightning_app.planner import plan
from lightning_app.planner.hardware import parse_memory
from lightning_app.strategies import FSDP2Strategy
from lightning_app.tasks import LanguageModel
from tests.planner import jobs
from tests.planner.jobs import BLOCK, DEPTH, WIDTH, Blocks, planned, row_of
from tests.text.tiny import write_model

SIZE = 4 * DEPTH * BLOCK


@pytest.mark.parametrize(
    ("kind", "options", "weights", "gradients", "state"),
    [
        (Blocks, {}, SIZE, SIZE, 2 * SIZE),
        (Blocks, {"precision": "bf16-true"}, SIZE // 2, SIZE // 2, SIZE),
        (jobs.MostlyFrozen, {}, SIZE, 4 * BLOCK, 4 * BLOCK),
        (jobs.Tied, {}, SIZE + 4000 * WIDTH, SIZE + 4000 * WIDTH, 2 * (SIZE + 4000 * WIDTH)),
    ],
)
def test_a_replica_holds_what_arithmetic_says(kind, options, weights, gradients, state):
    row = row_of(planned(kind, 4, **options), "ddp")
    assert row.memory.weights == weights
    assert (row.memory.gradients, row.memory.optimizer) == pytest.approx((gradients, state), rel=0.1)
    assert row.exchanged == 2 * gradients * 3 / 4


def test_offload_moves_the_optimizer_to_the_host_and_machines_add_a_layout():
    comparison = planned(Blocks, 2, num_nodes=2, accelerator="gpu")
    fsdp, offload = row_of(comparison, "fsdp"), row_of(comparison, "fsdp, offload")
    assert offload.memory.optimizer == 0 and fsdp.memory.optimizer >= 2 * SIZE / 4
    assert offload.host_memory > fsdp.host_memory
    assert row_of(comparison, "fsdp in each machine").strategy().shard_size == 2


def test_equal_stages_idle_as_the_schedule_says():
    assert row_of(planned(Blocks), "pipeline, 2 stages").idle == pytest.approx(1 / 9, abs=0.03)


def test_less_memory_changes_the_recommendation_and_each_remedy_works():
    def planned(*args, **options):
        return jobs.planned(Blocks, *args, strategy=FSDP2Strategy(min_params=1000), **options)

    roomy = planned(2)
    assert roomy.recommended is roomy.rows[0] and not roomy.remedies
    least = min(row.memory.total for row in roomy.rows)
    assert planned(2, round(least / 0.84)).recommended.memory.total < row_of(roomy, "ddp").memory.total
    on_shares = planned(2, "1MB").rows
    assert all(
        row.needs_shares == row.name.count("whole_batch false") == (row.options.get("whole_batch") is False)
        for row in on_shares
    )
    full = planned(2, round(min(row.memory.total for row in on_shares) / 0.86))
    assert full.recommended is None and "Nothing fits" in str(full)
    more, lower = (
        next(remedy for remedy in full.remedies if remedy.startswith(kind)).split()
        for kind in ("More devices", "A lower precision")
    )
    assert planned(int(more[3]), full.hardware.memory).recommended
    assert planned(2, full.hardware.memory, precision=lower[4]).recommended


def test_the_jobs_other_strategy_options_are_kept():
    comparison = planned(Blocks, strategy=FSDP2Strategy(timeout=77, cpu_offload=True))
    assert {row.strategy().timeout for row in comparison.rows} == {77}
    assert not row_of(comparison, "fsdp").strategy().cpu_offload


class Huge(Blocks):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(WIDTH, 10**5), nn.Linear(10**5, 10**5), nn.Linear(10**5, WIDTH))


def test_ten_billion_parameters_take_no_memory():
    before = psutil.Process().memory_info().rss
    assert row_of(planned(Huge, 8, "1TB"), "ddp").memory.weights > 4e10
    assert psutil.Process().memory_info().rss - before < 3e8


def test_a_module_that_was_made_beforehand_and_the_random_state_stay_as_they_are():
    module = Blocks()
    weights, state = {name: value.clone() for name, value in module.state_dict().items()}, torch.get_rng_state()
    assert row_of(planned(lambda: module), "ddp").memory.weights == SIZE
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and all(p.grad is None for p in module.parameters())


def test_a_hugging_face_model_needs_only_its_config(tmp_path):
    folder = write_model(tmp_path / "model")
    size = sum(4 * parameter.numel() for parameter in LanguageModel(str(folder)).parameters())
    (folder / "model.safetensors").unlink()
    data = DataLoader([{"input_ids": tokens} for tokens in torch.randint(300, (8, 16))], 4)
    comparison = plan(lambda: (LanguageModel(str(folder)), data), 2, "1GB")
    assert row_of(comparison, "ddp").memory.weights == size and not comparison.is_lower_bound


class Padded(Blocks):
    def train_dataloader(self):
        def pad(samples):
            return [nn.utils.rnn.pad_sequence(samples, batch_first=True)] * 2

        return DataLoader([torch.randn(n, WIDTH) for n in (3, 4, 5, 6, 2, 31, 7, 8, 9, 9, 9, 9)], 4, collate_fn=pad)


def test_of_batches_that_vary_the_largest_is_planned_for():
    batch = planned(Padded).batch
    assert f"4 × 31 × {WIDTH}" in batch and "They vary" in batch


class Routed(Blocks):
    def training_step(self, batch):
        choice = self.blocks[0](batch[0])[:, :2].argmax(1)
        parts = [self.blocks[1 + expert](batch[0][choice == expert]) for expert in range(2)]
        return torch.cat(parts).square().mean()


class ExitsEarly(Blocks):
    def training_step(self, batch):
        hidden = self.blocks[0](batch[0])
        return F.mse_loss(self.blocks[1:](hidden) if hidden.std() > 0.5 else hidden, batch[1])


class Converges(Blocks):
    def training_step(self, batch):
        hidden = self.blocks[0](batch[0])
        while not hidden.norm() < 1:
            hidden = hidden / 2
        return hidden.square().mean()


@pytest.mark.parametrize("kind", [Routed, ExitsEarly, Converges])
def test_shapes_that_depend_on_values_give_a_lower_bound_and_the_place(kind):
    comparison = planned(kind)
    assert comparison.is_lower_bound and "test_counting.py, line" in comparison.uncounted[0]
    assert "≥" in str(comparison) and "may fit" in comparison.reason


class Checked(Blocks):
    def training_step(self, batch):
        rows = batch[0][:, 0] > -100
        loss = F.mse_loss(self.blocks(batch[0][rows]), batch[1][rows])
        assert loss.isfinite()
        self.log("loss", loss.item())
        return loss


def test_assertions_logs_and_masks_from_the_data_leave_the_figures_exact():
    assert not planned(Checked).is_lower_bound


def test_a_pipeline_that_could_not_overlap_is_left_out_with_the_reason():
    comparison = planned(jobs.GAN)
    assert not any("pipeline" in row.name for row in comparison.rows)
    assert "optimizes manually" in comparison.notes[0]


@given(st.integers(1, 999), st.sampled_from([("MB", 10**6), ("gb", 10**9), (" GiB", 2**30), ("TB", 10**12)]))
def test_memory_is_read_with_its_unit(number, unit):
    assert parse_memory(f"{number}{unit[0]}") == number * unit[1]


@pytest.mark.parametrize("memory", [80, "80", "0GB", "-1GB", "80G", "1,5GB", "nanGB", "", None, True])
def test_memory_that_is_unclear_is_refused(memory):
    with pytest.raises(UserError, match="such as 80GB"):
        parse_memory(memory)


def test_a_batch_that_the_data_cannot_fill_is_pointed_out():
    def build():
        return (module := Blocks()), DataLoader(module.train_dataloader().dataset, batch_size=100_000)

    assert "a full batch of 100000 would need more" in str(plan(build, 2, "1GB", accelerator="cpu"))
