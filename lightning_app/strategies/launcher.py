"""Lightning's launcher interface, on top of ``processes``."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.trainer.states import TrainerFn

from lightning_app.errors import UserError
from lightning_app.parallel.patches import Patches
from lightning_app.processes import rendezvous, scratch, tuning
from lightning_app.processes.ranks import PROCESSES, Ranks, exit_with_parent
from lightning_app.strategies import internals, requeuing


class Launcher:
    """Unless torchrun, SLURM or ``launch`` has started the ranks, rank 0 runs its own command again for the others.

    Unlike Lightning's launcher, it ends all ranks if one fails, and on one machine it needs no MASTER_PORT.
    """

    is_interactive_compatible = True

    def __init__(self, environment: ClusterEnvironment, processes: int, nodes: int) -> None:
        self.environment, self.processes, self.nodes = environment, processes, nodes
        self.has_checkpoint = False
        """Whether this rank's command starts from a checkpoint."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        exit_with_parent()
        started = int(os.environ.get(PROCESSES, os.environ.get("LOCAL_WORLD_SIZE", self.processes)))
        if started != self.processes:
            raise UserError(
                f"{started} processes were started on this machine, but the trainer has devices={self.processes}. "
                f"Set --trainer.devices {started}."
            )
        self.environment.validate_settings(num_devices=self.processes, num_nodes=self.nodes)
        if self.processes > 1 and not self.environment.creates_processes_externally:
            Ranks.start_others(self.processes, self.nodes)
        tuning.divide_cores(self.processes)
        scratch.remove_abandoned()
        with rendezvous.running(), Patches() as patches:
            if trainer is not None:
                internals.wrap_checkpoint_choice(trainer, patches, partial(self._choose_checkpoint, trainer))
            return function(*args, **kwargs)

    def _choose_checkpoint(self, trainer: Trainer, path: Any) -> Any:
        if trainer.state.fn == TrainerFn.FITTING:
            path = requeuing.checkpoint_of_job(trainer.default_root_dir) or path
        self.has_checkpoint = path is not None
        return path

    def kill(self, signum: int) -> None:
        """Signals need no forwarding: the ranks tell each other between steps."""
