"""A group of ranks and its collectives. DTensor, torchmetrics and folder checkpoints run their own."""

import io
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_app.errors import UserError

Result = TypeVar("Result")

FOR_UNIT, FOR_WEIGHTS, FOR_ROWS, FOR_TARGETS = _REQUESTS = (
    "about to gather a unit",
    "asking for weights of other stages",
    "using all rows of a large tensor, which is divided among the ranks",
    "counting the targets of a loss",
)
BUCKET = 1 << 22  # Elements in one collective: few calls for a small model, and little spare memory for a large one.
_MESSAGE_BYTES = 2048  # Enough for some thirty logged values. A longer message takes a second collective.
_POST_BYTES = 2048  # Most descriptions of tensors fit, and so need no second message.
_POSTED = 8  # Messages that may be on their way. A stage then runs up to four microbatches ahead of the next.
_HEADER = struct.Struct("<8sQ")
_MAGIC = b"lapp-msg"
_CPU = torch.device("cpu")


class Transport(Protocol):
    """A quicker all-gather than the process group's, for some vectors."""

    capacity: int

    def carries(self, vector: Tensor) -> bool: ...
    def gather(self, vector: Tensor) -> Tensor: ...
    def gather_bytes(self, packet: bytes) -> list[bytes]: ...
    def close(self) -> None: ...


class Group:
    """All its ranks, which are numbered within it, call each method together. In a group of one, nothing is sent."""

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self.process_group = process_group
        self.rank, self.size = (process_group.rank(), process_group.size()) if process_group else (0, 1)
        self.transport: Transport | None = None
        self._posted: list[tuple[Any, Tensor]] = []
        self.servers: dict[str, Callable[[list[Any]], Any]] = {}
        """Handlers for requests that only some ranks make, by the name of the activity. A rank that is waiting in
        another ``all_gather_checked`` calls the handler too, with None as its own payload, and then goes on waiting."""

    def before_exchange(self, activity: str) -> None:
        """Called first in ``all_gather_checked``. FSDP catches up here with the gathers that the others have begun."""

    @classmethod
    def world(cls, size: int | None = None) -> Self:
        """All ranks, for code that also runs under Lightning's own strategies. With ``size`` 1, this rank alone."""
        return cls(dist.group.WORLD if dist.is_initialized() and size != 1 else None)

    def each_rank_alone(self) -> Any:
        """For the group of all ranks: a new process group of this rank alone."""
        return dist.new_subgroups(1, group=self.process_group)[0]

    def for_another_thread(self) -> Any:
        """For the group of all ranks: a new process group of the same ranks, for CPU tensors."""
        return dist.new_group(backend="gloo")

    # Python objects. A tensor that the sender has on its GPU arrives on the receiver's own.

    def all_gather_checked(self, activity: str, payload: Any = None) -> list[Any]:
        """Every rank's small ``payload``, in one collective. ``activity`` completes the sentence "This rank is ...".

        Ranks that have taken different paths get an error, where a bare collective would hang or mix up numbers.
        """
        if self.size == 1:
            return [payload]
        self.before_exchange(activity)
        messages = self._swap(_pickled((activity, payload)))
        while kind := next(
            (k for k in _REQUESTS if k in self.servers and any(k == other for other, _ in messages)), None
        ):
            requests = [request if other == kind else None for other, request in messages]
            if activity == kind:
                return requests
            self.servers[kind](requests)
            messages = self._swap(_pickled((activity, payload)))
        for rank, (other, _) in enumerate(messages):
            if other != messages[0][0]:
                raise UserError(
                    f"The ranks have taken different paths: rank 0 is {messages[0][0]}, and rank {rank} is {other}. "
                    "Code that needs the other ranks must run on all of them, so move it out of conditions on the "
                    "rank or on the data, such as `if trainer.is_global_zero`. For one rank to use split weights, "
                    "let all enter `with trainer.strategy.whole_model():` first."
                )
        return [payload for _, payload in messages]

    def all_gather_object(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        messages = [b""] * self.size
        dist.all_gather_object(messages, _pickled(value), self.process_group)
        return [pickle.loads(message) for message in messages]

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        if self.size == 1:
            return value
        message = [_pickled(value) if self.rank == source else b""]
        dist.broadcast_object_list(message, group=self.process_group, group_src=source, device=_CPU)
        return value if self.rank == source else pickle.loads(message[0])

    def send_object(self, value: Any, source: int, target: int) -> Any:
        """The ``value`` of ``source`` on ``target``, and None elsewhere. Only those two ranks wait."""
        if self.rank == source != target:
            dist.send_object_list([_pickled(value)], group=self.process_group, group_dst=target, device=_CPU)
        elif self.rank == target != source:
            message = [b""]
            dist.recv_object_list(message, group=self.process_group, group_src=source, device=_CPU)
            value = pickle.loads(message.pop())
        return value if self.rank == target else None

    def result_of(self, rank: int, function: Callable[[], Result]) -> Result:
        """Call ``function`` on one rank. All return its result, or raise its ``UserError``."""
        result: Any = None
        problem = None
        if self.rank == rank:
            try:
                result = function()
            except UserError as error:  # Any other error keeps its traceback, and the launcher ends the other ranks.
                problem = error
        result, problem = self.broadcast_object((result, problem), rank)
        if problem is not None:
            raise problem
        return result

    # Tensors

    def barrier(self) -> None:
        self.all_gather_checked("waiting at a barrier")

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite ``tensors`` with those of ``source``."""

        def overwrite(flat: Tensor) -> None:
            if self.transport and flat.numel() and self.transport.carries(flat):
                flat.view(-1).copy_(self.transport.gather(flat.view(-1))[source])
            else:
                dist.broadcast(flat, group=self.process_group, group_src=source)

        if self.size > 1:
            _in_buckets(tensors, overwrite)

    def send(self, tensor: Tensor, source: int, target: int) -> None:
        """Overwrite the ``tensor`` of ``target`` with that of ``source``. Only those two ranks call it."""
        if self.rank == source:
            dist.send(tensor, group=self.process_group, group_dst=target)
        else:
            dist.recv(tensor, group=self.process_group, group_src=source)

    def post(self, about: Any, tensors: Sequence[Tensor], target: int) -> None:
        """Send without waiting. The target calls ``await_post``, and then ``send`` for each of the tensors."""
        message = _pickled(about)
        packet = (_HEADER.pack(_MAGIC, len(message)) + message).ljust(_POST_BYTES, b"\0")
        memory = torch.frombuffer(bytearray(packet), dtype=torch.uint8)
        for tensor in (*filter(len, memory.tensor_split([_POST_BYTES])), *tensors):
            self._posted.append((dist.isend(tensor, group=self.process_group, group_dst=target), tensor))
        self.finish_posts(keep=_POSTED)

    def await_post(self, source: int) -> Any:
        self.send(first := torch.empty(_POST_BYTES, dtype=torch.uint8), source, self.rank)
        packet = first.numpy().tobytes()
        if (rest := _HEADER.size + _HEADER.unpack_from(packet)[1] - _POST_BYTES) > 0:
            self.send(second := torch.empty(rest, dtype=torch.uint8), source, self.rank)
            packet += second.numpy().tobytes()
        return pickle.loads(packet[_HEADER.size :])

    def finish_posts(self, keep: int = 0) -> None:
        while len(self._posted) > keep:
            self._posted.pop(0)[0].wait()

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """In place. ``operation`` is the name of one of torch's, such as sum or max."""
        if self.transport and operation in ("sum", "max") and tensor.numel() and self.transport.carries(tensor):
            rows = self.transport.gather(tensor.reshape(-1))
            tensor.copy_((rows.sum(0) if operation == "sum" else rows.amax(0)).view(tensor.shape))
        elif self.size > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation.upper()), group=self.process_group)
        return tensor

    def all_gather(self, vector: Tensor) -> Tensor:
        """Every rank's ``vector`` as the rows of a matrix, which is valid until the next collective."""
        if self.transport and self.transport.carries(vector):
            return self.transport.gather(vector)
        rows = vector.expand(self.size, -1).clone()
        if self.size > 1:
            dist.all_gather(list(rows), vector, self.process_group)
        return rows

    def concatenate(self, own: Tensor, sizes: Sequence[int]) -> Tensor:
        """All ranks' tensors, which have ``sizes`` rows, as a new contiguous one."""
        whole, start = torch.empty(sum(sizes), *own.shape[1:], dtype=own.dtype, device=own.device), 0
        if not whole.numel():
            return whole
        length = own.shape[1:].numel() * own.element_size()
        parts = (memory := whole.view(-1).view(torch.uint8)).split([size * length for size in sizes])
        whole.narrow(0, sum(sizes[: self.rank]), sizes[self.rank]).copy_(own)
        if len(set(sizes)) == 1 and own.nbytes <= BUCKET:
            memory.view(self.size, -1).copy_(self.all_gather(parts[self.rank]))
            return whole
        while start < (longest := max(sizes) * length):  # In pieces, since each is padded and copied once more.
            padded = parts[0].new_empty(min(longest - start, BUCKET))
            pieces = [part[start : start + len(padded)] for part in parts]
            padded[: len(pieces[self.rank])] = pieces[self.rank]
            for piece, row in zip(pieces, self.all_gather(padded), strict=True):
                piece.copy_(row[: len(piece)])
            start += len(padded)
        return whole

    def all_gather_into(self, rows: Tensor, vector: Tensor) -> None:
        """For a group with a transport, and a vector of any size. It may be this rank's own row."""
        assert self.transport is not None
        length = self.transport.capacity // vector.element_size()
        for start in range(0, len(vector), length):
            gathered = self.transport.gather(vector[start : start + length])
            rows[:, start : start + length] = gathered

    def reduce_scatter(self, total: Tensor, rows: Tensor) -> None:
        """Each rank gets the sum of the rows that all have for it."""
        if self.transport is None or not rows.is_cpu:
            dist.reduce_scatter_tensor(total, rows.reshape(-1), group=self.process_group)
            return
        length = self.transport.capacity // (self.size * rows.element_size())
        for start in range(0, len(total), length):
            gathered = self.transport.gather(rows[:, start : start + length])
            torch.sum(gathered[:, self.rank], 0, out=total[start : start + length])

    def average(self, vector: Tensor) -> torch.futures.Future[Tensor]:
        """An average in place. On CPUs it does not depend on the order of its terms.

        With three ranks or more, that order depends on where in its bucket a gradient lies, and on the transport.
        """
        is_wide = self.size > 2 and vector.is_cpu
        if self.transport and vector.is_cpu:
            for piece in vector.split(self.transport.capacity // vector.element_size()):
                first, *others = self.transport.gather(piece)
                total = first.to(torch.float64, copy=True) if is_wide else piece.copy_(first)
                for other in others:
                    total += other
                piece.copy_(total.div_(self.size))
            future: torch.futures.Future[Any] = torch.futures.Future()
            future.set_result(vector)
            return future
        terms = vector.double() if is_wide else vector

        def divide(done: torch.futures.Future[Any]) -> Tensor:
            done.value()  # Raises the collective's error.
            return vector.copy_(terms.div_(self.size))

        return dist.all_reduce(terms, group=self.process_group, async_op=True).get_future().then(divide)

    def sum_gradients(self, parameters: Sequence[Tensor], divisor: int = 1) -> None:
        """Add up the gradients of each parameter's copies. One that has no gradient on any rank keeps none."""
        if self.size == 1 or not parameters:
            return
        kinds = [0 if p.grad is None else 1 if p.grad.is_sparse else 2 for p in parameters]
        dense = []
        for parameter, kind in zip(parameters, self.all_reduce(torch.tensor(kinds), "max").tolist(), strict=True):
            if kind == 1:
                parameter.grad = self._sum_sparse(parameter) / divisor
            elif kind == 2:
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = (
                        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                    )
                dense.append(local(parameter.grad))
        _in_buckets(dense, lambda flat: self.all_reduce(flat if divisor == 1 else flat.div_(divisor)))

    def _sum_sparse(self, parameter: Tensor) -> Tensor:
        """NCCL has no sparse all-reduce, so the rows go by way of the CPU."""
        own = None if parameter.grad is None else parameter.grad.coalesce()
        parts = self.all_gather_object(None if own is None else (own.indices().cpu(), own.values().cpu()))
        indices, values = zip(*filter(None, parts), strict=True)
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), parameter.shape, check_invariants=False
        )
        return total.coalesce().to(parameter.device)

    def _swap(self, message: bytes) -> list[tuple[str, Any]]:
        packet = (_HEADER.pack(_MAGIC, len(message)) + message)[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        if self.transport:
            packets = self.transport.gather_bytes(packet)
        else:
            rows = self.all_gather(torch.frombuffer(bytearray(packet), dtype=torch.uint8))
            packets = [row.tobytes() for row in rows.numpy()]
        headers = [_HEADER.unpack_from(packet) for packet in packets]
        if any(magic != _MAGIC for magic, _ in headers):
            own = pickle.loads(message)
            return [own if magic == _MAGIC else ("in an optimizer step", None) for magic, _ in headers]
        if any(_HEADER.size + length > _MESSAGE_BYTES for _, length in headers):
            return [pickle.loads(item) for item in self.all_gather_object(message)]
        return [pickle.loads(packet[_HEADER.size :]) for packet in packets]


class _HostPickler(pickle.Pickler):
    """torch pickles a tensor with its device's index, so each receiver would open a context on the sender's GPU."""

    def reducer_override(self, value: Any) -> Any:
        # A parameter pickles its data as a plain tensor.
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter) or value.is_cpu or value.is_meta:
            return NotImplemented
        return _on_own_device, (value.detach().cpu(), value.device.type, value.requires_grad)


def _on_own_device(tensor: Tensor, device_type: str, requires_grad: bool) -> Tensor:
    return tensor.to(device_type).requires_grad_(requires_grad)


def _pickled(value: Any) -> bytes:
    with io.BytesIO() as file:
        _HostPickler(file).dump(value)
        return file.getvalue()


@contextmanager
def without_other_ranks() -> Iterator[None]:
    """To the code inside, ``torch.distributed`` is not initialised. One rank can enter this by itself."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of ``tensor``, or ``tensor`` itself if it is not sharded."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def unsharded(tensor: Tensor, device: torch.device) -> Tensor:
    """The whole of ``tensor``. The ranks that share it call this together, and gather it on ``device``."""
    return tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Apply an in-place ``collective`` to ``tensors``, several small ones at a time."""
    for bucket in _buckets([tensor.data for tensor in tensors if tensor.layout == torch.strided]):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            if 0 not in tensor.stride():  # An expanded tensor, such as a row of positions, cannot be written to.
                tensor.copy_(values.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in (tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind):
            if bucket and size + tensor.numel() > BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.numel()
        yield bucket
