"""Random state that is derived from the position in the run, so a checkpoint need not store it."""

import random
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, Self

import numpy as np
import torch


class RNGStream(IntEnum):
    """What random numbers are drawn for. Each purpose has a stream of its own."""

    ORDER = 0
    FETCH = 1
    STEP = 2
    TRANSFER = 3
    BEFORE_STEP = 4
    AFTER_STEP = 5
    EPOCH = 6
    LOADERS = 7
    AFTER_FIT = 8
    BEFORE_TRANSFER = 9
    COLLATE = 10


def derive(*position: int) -> int:
    """A 32-bit seed. Python's hash of a tuple of integers mixes well and is the same in every process."""
    return hash(position) & 0xFFFFFFFF


def reseed(*position: int) -> None:
    """Seed Python's, NumPy's and torch's global generators."""
    seed = derive(*position)
    random.seed(seed)
    np.random.seed(derive(seed))  # From torch's seed, it would draw the same integers as torch.
    # torch.manual_seed also visits every other backend, which costs ten times as much.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def get_random_state() -> tuple[Any, ...]:
    """The state of the global generators, in a form that can be sent to another rank."""
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def set_random_state(state: tuple[Any, ...]) -> None:
    python, numpy, cpu, cuda = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    if cuda is not None:
        torch.cuda.set_rng_state(cuda)


def remember_random_state() -> Callable[[], None]:
    """Return a function that puts the global generators back as they are now."""
    return partial(set_random_state, get_random_state())


def torch_generators() -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *on_gpu]


class RankRNG:
    """In the block this rank draws its own numbers, as for dropout. Afterwards the draws go on as they would have.

    Args:
        rank: Tells its numbers from the other ranks'.
        in_python: Whether the block may draw from Python's or NumPy's generators, which are slow to save.

    Attributes:
        has_drawn: Whether the block has drawn from torch's.
    """

    def __init__(self, rank: int, in_python: bool) -> None:
        self.rank, self.in_python, self.has_drawn = rank, in_python, False
        self._generators = torch_generators()

    def __enter__(self) -> Self:
        self._outside = [generator.get_state() for generator in self._generators]
        self._restore = remember_random_state() if self.in_python else None
        seed = derive(int(torch.randint(2**31, ())), self.rank)
        if self.in_python:
            reseed(seed)
        self._inside = [generator.manual_seed(seed).get_state() for generator in self._generators]
        return self

    def __exit__(self, *error: object) -> None:
        for generator, inside, outside in zip(self._generators, self._inside, self._outside, strict=True):
            self.has_drawn |= not generator.get_state().equal(inside)
            generator.set_state(outside)
        if self._restore:
            self._restore()


def has_drawn_since(state: tuple[Any, ...], in_torch: bool = True) -> bool:
    """From Python's or NumPy's global generator, or with ``in_torch`` from any."""
    python, numpy, cpu, cuda = get_random_state()
    same_numpy = numpy[2:] == state[1][2:] and np.array_equal(numpy[1], state[1][1])
    same_torch = not in_torch or (cpu.equal(state[2]) and (state[3] is None or cuda.equal(state[3])))
    return not (python == state[0] and same_numpy and same_torch)
