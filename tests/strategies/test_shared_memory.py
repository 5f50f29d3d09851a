import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_app.parallel.group import Group
from lightning_app.processes.shared_memory import CAPACITY, SharedMemory
from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    init_process_group,
    on_ranks,
    plain_fit,
    trainer_for,
    weights_of,
)


def connect(timeout):
    world = Group.world()
    return SharedMemory.connect(world.rank, world.size, world.all_gather_object, timeout)


@on_ranks(2, 3)
@pytest.mark.parametrize("busy_wait", [0, 0.001])
def test_every_rank_gets_every_vector_however_far_one_runs_ahead(processes, busy_wait):
    init_process_group(processes)
    shared, rank = connect(timeout=60), dist.get_rank()
    shared.busy_wait = busy_wait
    for turn in range(300):
        kind = (torch.float32, torch.int64, torch.bfloat16)[turn % 3]
        size = CAPACITY // kind.itemsize if turn % 50 == 0 else 1 + turn
        expected = m.draw(processes, size, seed=turn).mul(100).to(kind)
        rows = shared.gather(expected[rank])
        if turn % 7 == rank:
            time.sleep(0.002)  # The others write their next vectors meanwhile.
        assert rows.equal(expected)
    dist.barrier()
    shared.close()


@on_ranks(2)
def test_a_silent_rank_and_one_that_has_left_are_told_apart(processes):
    init_process_group(processes)
    shared = connect(timeout=0.1)
    for message in ("Timed out waiting", "rank 1 has left"):
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=message):
                shared.gather(torch.ones(1))
        dist.barrier()
        if dist.get_rank() == 1:
            shared.close()
        dist.barrier()
    shared.close()


class Wide(m.Base):
    """Its buckets lie on both sides of the capacity."""

    lr = 0.01

    def build(self):
        return nn.Sequential(nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))


@on_ranks(2, 3)
@pytest.mark.parametrize("case", ["large", "no pipes"])
def test_what_shared_memory_cannot_carry_at_once_is_averaged_too(processes, case):
    module, expected = (Wide() if case == "large" else m.Base() for _ in range(2))
    trainer = trainer_for("ddp", processes, max_epochs=3)
    with mock.patch.object(os, "mkfifo", os.mkfifo if case == "large" else mock.Mock(side_effect=PermissionError)):
        trainer.fit(module, module.loader())
    plain_fit(expected, [list(module.loader())] * 3)
    assert_same_weights(weights_of(trainer), expected.state_dict())
