"""Running any code on a cut model, with no overlap: every rank runs it, and each block runs on the stage that holds it.

That stage sends the block's output to the others, and later the gradient of its input. A weight that the code uses
outside such a block is borrowed.
"""

from collections.abc import Hashable
from typing import Any

import torch

from lightning_app.errors import UserError
from lightning_app.parallel.batch.batch_shard import plain
from lightning_app.parallel.batch.calls import CallHandler, LayerCall
from lightning_app.parallel.batch.counted import CountedLoss, OnCountedLoss
from lightning_app.parallel.batch.seeds import get_random_state, has_drawn_since, set_random_state
from lightning_app.parallel.batch.trials import CannotTry, Trial, trial
from lightning_app.parallel.operations import has_users_hooks_inside
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.pipeline.chain import ExchangeChain
from lightning_app.parallel.placed_model import PlacedModel


class LockStep(CallHandler):
    """A block is a call whose weights are all on one rank, and that has no effect but its output and its buffers.

    Attributes:
        anchor: Every block's output depends on it, so that all ranks take part in its backward pass.
        in_graph: The layers whose weights the step's backward pass may need.
    """

    def __init__(self, placed: PlacedModel) -> None:
        # FSDP wraps each argument of a unit, so on its own stage a tensor that is passed twice arrives as two.
        super().__init__(placed.module, repeats=placed.layout.sharding is not None)
        self.placed, self.group = placed, placed.mesh.pipeline
        self.anchor = torch.empty(0, device=placed.device, requires_grad=True)
        self.in_graph: set[str] = set()
        self._chains: list[ExchangeChain] = []
        self._owners: dict[Hashable, int | None] = {}

    def begin_step(self) -> None:
        super().begin_step()
        assert self.placed.borrowing is not None
        self.in_graph, self.placed.borrowing.in_graph = set(), set()
        while self._chains:
            self._chains.pop().close()

    def new_chain(self) -> ExchangeChain:
        self._chains.append(ExchangeChain(self.group, self.anchor))
        return self._chains[-1]

    def forget_owners(self) -> None:
        self._owners.clear()

    def handle(self, call: LayerCall) -> tuple[Any] | None:
        placed, kind = self.placed, call.kind
        assert placed.borrowing is not None
        if has_users_hooks_inside(call.layer):
            return None
        # A trial gathers weights, so the replicas that share them run it together, even if the call is new to only one.
        is_new = any(placed.mesh.shards.all_gather_checked(f"calling {call.name}", kind not in self._owners))
        if not is_new and self._owners[kind] is None:
            return None
        if not (holders := placed.plan.ranks_with_all(call.name)):
            self._owners[kind] = None
            return None
        # An operation on a weight that is an argument borrows it.
        call = call.with_tensors([t.clone() if placed.name_of(t) else plain(t) for t in call.inputs.tensors])
        self.group.all_gather_checked(f"calling {call.name}")
        with placed.borrowing.in_block(next(call.layer.buffers(), None) is not None), self.inside():
            if is_new:
                is_block = self.group.result_of(min(holders), lambda: self._has_no_other_effect(call))
                self._owners[kind] = min(holders) if is_block else None
            return None if (owner := self._owners[kind]) is None else (self._run_on(owner, call),)

    def _has_no_other_effect(self, call: LayerCall) -> bool:
        args, kwargs = call.inputs.unpack([tensor.detach().clone() for tensor in call.inputs.tensors])
        on_loss = CountedLoss.as_usual if self.placed.layout.whole_batch else _needs_all_ranks
        try:
            with trial(call.layer, args, kwargs) as watch, OnCountedLoss(on_loss):
                output = pack(call.forward(*args, **kwargs))
                only_buffers = all(change.place.is_buffer for change in watch.state.changes())
        except Exception:
            return False
        return output is not None and not output.local and only_buffers and not watch.has_hidden_inputs

    def _run_on(self, owner: int, call: LayerCall) -> Any:
        chain, given, output, about = self.new_chain(), call.inputs.tensors, None, None
        if torch.is_grad_enabled():
            self.in_graph.add(call.name)
            entered = iter(chain.enter_on(owner, [tensor for tensor in given if tensor.requires_grad]))
            call = call.with_tensors([next(entered).clone() if tensor.requires_grad else tensor for tensor in given])
        if self.group.rank == owner:
            before = get_random_state()
            try:
                if (output := pack(call.run())) is None or output.local:
                    raise UserError(f"The output of {call.name} cannot be sent to the other stages. Use ddp or fsdp.")
            except Exception as error:  # The step may catch it, and must then do so on all ranks.
                self.group.all_gather_checked(
                    f"ending {call.name}", f"{call.name} has raised {error!r} on another stage."
                )
                raise
            Trial.note_sent(output.tensors)
            about = (
                output.form,
                list(map(call.input_like, output.tensors)),
                get_random_state() if has_drawn_since(before) else None,
            )
        if isinstance(about := self.group.all_gather_checked(f"ending {call.name}", about)[owner], str):
            raise RuntimeError(about)
        form, like, random_state = about
        if random_state:
            set_random_state(random_state)
        tensors = chain.broadcast(output.tensors if output else (), owner)
        return Packed(form, [], []).unpack(list(map(call.like_input, tensors, like)))


def _needs_all_ranks(loss: CountedLoss) -> torch.Tensor:
    raise CannotTry("it counts the targets of all replicas")
