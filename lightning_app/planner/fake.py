"""Running any code on tensors that have a shape but no values, and take no memory.

A *fake* tensor is an ordinary CPU tensor over pages that nobody ever writes. Weights are fake, as is all that is
computed from them. What comes from the batch alone is really computed, so that masks and lengths keep their values.
``FakeTensorMode`` would lose those, and the meta device takes other paths through attention and RNNs.
"""

import math
import mmap
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_app.parallel import torch_internals
from lightning_app.parallel.trees import map_instances, map_tensors, tensors_in
from lightning_app.planner import kernels
from lightning_app.planner.guesses import Guesses

_LARGEST_REAL = 16 << 20  # Bytes. In a step, a larger result is fake even if it comes from the batch alone.
_LARGEST_LIKE = 64 << 10  # Of zeros_like and its kin. Larger ones are mostly the optimizer's state.
_LARGEST_FALLBACK = 512 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_PAGES = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE}

Observer = Callable[[Any, Any, dict[str, Any], Any], None]


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Shape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def elements(self) -> int:
        """How many its storage needs."""
        return 0 if 0 in self.size else 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


class FakeMode(torch_internals.TorchDispatchMode):
    """Inside this mode, an operation on unknown values only works out the shapes of its results."""

    def __init__(self) -> None:
        super().__init__()
        self.guesses = Guesses()
        self.unknown: WeakSet[torch.UntypedStorage] = WeakSet()
        """The storages of fake tensors, and the real ones that unknown values would have been written to."""
        self.observer: Observer | None = None
        """Called after each operation with its arguments and its result."""
        self._in_step = False
        self._pages, self._offset = mmap.mmap(-1, 1 << 30, **_PAGES), 0
        self._shapes: dict[Hashable, Any] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a training step. Data sets are built outside it, and may be of any size."""
        self._in_step = True
        try:
            with _Reads(self):
                yield
        finally:
            self._in_step = False

    def empty(self, shape: Shape) -> Tensor:
        self._offset += 64  # Libraries find tied weights by their addresses.
        if self._offset + shape.nbytes > len(self._pages):
            self._pages = mmap.mmap(-1, 2 * (self._offset + shape.nbytes), **_PAGES)
        with torch_internals.without_dispatch_modes(), torch_internals.without_modes():
            tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
            if shape.elements:
                tensor = torch.frombuffer(self._pages, dtype=shape.dtype, count=shape.elements, offset=self._offset)
            self.unknown.add(storage := tensor.untyped_storage())
            return tensor.set_(storage, 0, shape.size, shape.stride)

    def is_unknown(self, tensor: Tensor) -> bool:
        with torch_internals.without_modes():
            return tensor.layout == torch.strided and not tensor.is_nested and tensor.untyped_storage() in self.unknown

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_internals.without_modes():
            result = self._run(func, args, kwargs)
            if self.observer:
                self.observer(func, args, kwargs, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind, tensors = kernels.kind_of(func), tensors_in((args, kwargs))
        unknown = list(filter(self.is_unknown, tensors))
        if kind.is_resize and unknown:
            return args[0].set_(self.empty(Shape.of(torch.empty(args[1], dtype=args[0].dtype, device="meta"))))
        if kind.name == "empty" and not self._in_step and (tensor := _unreserved(args[0], kwargs)) is not None:
            return tensor
        if kind.is_view or not (unknown or (self._in_step and kind.makes_tensors)):
            return func(*args, **kwargs)
        if unknown and kind.reads:
            return self._read(func, args, kwargs)
        written = kind.written(args, kwargs)
        self.unknown.update(tensor.untyped_storage() for tensor in tensors_in(written) if not tensor.is_sparse)
        if kind.is_in_place:
            return written[0] if kind.returns else None
        if kind.is_indexing and not any(t.dtype == torch.bool and self.is_unknown(t) for t in tensors_in(args[1])):
            args = args[0], kernels.without_masks(args[1])
        shapes = self._shapes_of(func, args, kwargs)
        if shapes is None:
            return self._really(func, args, kwargs) if unknown else func(*args, **kwargs)
        largest = _LARGEST_REAL if not unknown else _LARGEST_LIKE if kind.ignores_values else -1
        if kind.makes_tensors and sum(shape.nbytes for shape in _shapes_in(shapes)) <= largest:
            return func(*args, **kwargs)
        result = map_instances(Shape, self.empty, shapes)
        if not kind.has_out:
            return result
        for given, made in zip(tensors_in(written), tensors_in(result), strict=False):
            if given.shape != made.shape:
                given.set_(made.untyped_storage(), 0, made.shape, made.stride())
        return written[0] if kind.returns == 1 else tuple(written) or None

    def _shapes_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result with a ``Shape`` for each tensor, or None if only the real operation can tell."""
        if any(t.layout != torch.strided or t.is_nested or t.is_meta for t in tensors_in((args, kwargs))):
            return None
        key = func, _key(args), _key(list(kwargs.items()))
        if key not in self._shapes:
            on_meta, options = map_tensors(_on_meta, (args, kwargs))
            if kernels.kind_of(func).takes_device:
                options |= {"device": "meta", "pin_memory": None}
            try:
                result = kernels.on_meta(func, on_meta, options)
                is_dense = all(tensor.layout == torch.strided for tensor in tensors_in(result))
                self._shapes[key] = map_tensors(Shape.of, result) if is_dense else None
            except Exception:  # If the arguments are at fault, the real operation says so.
                self._shapes[key] = None
        return self._shapes[key]

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_flag = len(args) > 1 or args[0].dtype == torch.bool
        if (answer := self.guesses.read(is_flag)) is None:
            return func(*args, **kwargs)
        return bool(answer) if is_flag else self.guesses.as_float(answer) if args[0].is_floating_point() else answer

    def _really(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute on zeros, or on ones."""
        kind, tensors = kernels.kind_of(func), tensors_in((args, kwargs))
        unknown = list(filter(self.is_unknown, tensors))
        is_guess = kind.shape_needs_values and (len(tensors) == 1 or not all(t.is_floating_point() for t in unknown))
        value = int(is_guess and self.guesses.shape())
        if sum(tensor.nbytes for tensor in unknown) > _LARGEST_FALLBACK:
            raise NotImplementedError(f"the shape of the result of {func} is not known without computing it")
        args, kwargs = map_tensors(lambda t: torch.full_like(t, value) if self.is_unknown(t) else t, (args, kwargs))
        result = func(*args, **kwargs)

        def faked(tensor: Tensor) -> Tensor:
            is_kept = tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta
            return tensor if is_kept else self.empty(Shape.of(tensor))

        # The second result of packing sequences comes from their lengths alone.
        return (faked(result[0]), result[1]) if kind.packs_sequences else map_tensors(faked, result)


class _Reads(TorchFunctionMode):
    """These methods read a tensor's memory with no operation that a dispatch mode would see."""

    def __init__(self, fake: FakeMode) -> None:
        super().__init__()
        self.fake = fake

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and self.fake.is_unknown(tensor := args[0]):
            answer = self.fake.guesses.read(tensor.dtype == torch.bool) or 0
            with torch_internals.without_dispatch_modes():
                values = torch.full_like(tensor, answer, memory_format=torch.contiguous_format)
                if tensor.is_floating_point():  # Unequal, so that a comparison among them selects some.
                    values.view(-1)[::2] = self.fake.guesses.as_float(answer)
                return func(values, *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})


def _unreserved(size: list[int], options: dict[str, Any]) -> Tensor | None:
    """A huge ``torch.empty``. The system would refuse to reserve a layer that is larger than its memory."""
    dtype, is_plain = options.get("dtype") or torch.get_default_dtype(), options.get("memory_format") is None
    nbytes = math.prod(size) * dtype.itemsize
    if nbytes <= _LARGEST_FALLBACK or not is_plain or torch.device(options.get("device") or "cpu").type != "cpu":
        return None
    storage = torch.frombuffer(mmap.mmap(-1, nbytes, **_PAGES), dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, size, torch.empty(size, device="meta").stride())


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _shapes_in(shapes: Any) -> list[Shape]:
    parts = [shapes] if isinstance(shapes, Shape) or not isinstance(shapes, list | tuple) else shapes
    return [part for part in parts if isinstance(part, Shape)]


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return Shape.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value.__class__.__name__, value if isinstance(value, Hashable) else None
