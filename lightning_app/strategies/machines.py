"""What a run on several machines needs of their disks. It is checked before the first step."""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment

from lightning_app.errors import UserError
from lightning_app.locations import as_os_errors, location, make_folder, remove
from lightning_app.parallel.group import Group
from lightning_app.processes import rendezvous

_SECONDS = 10  # A network disk may show another machine's new file late.


def require_checkpoint_on_all(ranks: Sequence[bool]) -> None:
    """``ranks`` says for each rank whether it has a checkpoint to start from."""
    if any(ranks) and not all(ranks):
        raise UserError(
            f"Only some of the nodes can see the checkpoint: rank {ranks.index(True)} does, and rank "
            f"{ranks.index(False)} does not. Put it, and --trainer.default_root_dir, on a shared disk or at a URL."
        )


def compare_checkpoints_early(is_found: bool) -> None:
    """For a command, which cannot even build its job without the checkpoint, and would leave the others waiting."""
    cluster: ClusterEnvironment
    if TorchElasticEnvironment.detect() and os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE"):
        cluster = TorchElasticEnvironment()
    elif not TorchElasticEnvironment.detect() and int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) > 1:
        cluster = SLURMEnvironment()
    else:
        return
    address = cluster.main_address, cluster.main_port
    ranks = rendezvous.gather_before_joining(str(is_found), cluster.global_rank(), cluster.world_size(), address)
    require_checkpoint_on_all([found == "True" for found in ranks])


def require_shared(folder: str, world: Group) -> None:
    """All ranks call it. Raises unless they all see a file that rank 0 writes into ``folder``."""

    def write() -> str:
        path = location(folder) / f".shared-{uuid.uuid4().hex}"
        try:
            with as_os_errors(path):
                make_folder(path.parent)
                path.write_bytes(b"shared")
        except OSError as error:
            raise UserError(f"Checkpoints cannot be written to {folder}: {error.strerror or error}.") from None
        return str(path)

    name, deadline = world.result_of(0, write), time.monotonic() + _SECONDS
    while not (is_seen := location(name).exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    ranks = world.all_gather_checked("looking for the checkpoints' folder", is_seen)
    if world.rank == 0:
        with suppress(OSError):
            remove(location(name))
    if not all(ranks):
        raise UserError(
            f"This run's checkpoints are folders, to which every rank writes, but rank {ranks.index(False)} cannot see "
            f"rank 0's {folder}. Put --trainer.default_root_dir on a shared disk or at a URL."
        )
