"""A random order of any number of samples, in constant memory."""

from collections.abc import Iterator
from hashlib import blake2b

import torch
from torch.utils.data import RandomSampler

_ROUNDS = 6


class ComputedShuffle(RandomSampler):
    """Computes each index when it is needed. torch's sampler lists them all, at some 40 bytes each on every rank.

    A Feistel network permutes the numbers below a power of four, and those beyond the data set are passed over.
    """

    def __iter__(self) -> Iterator[int]:
        key = int(torch.randint(2**62, (), generator=self.generator)).to_bytes(8, "little")
        size = len(self.data_source)
        half = max(((size - 1).bit_length() + 1) // 2, 3)  # Bits. With fewer, some orders would be much more likely.
        for number in range(1 << 2 * half):
            left, right = divmod(number, 1 << half)
            for turn in range(_ROUNDS):
                mixed = blake2b((right * _ROUNDS + turn).to_bytes(8, "little") + key, digest_size=8).digest()
                left, right = right, left ^ int.from_bytes(mixed, "little") % (1 << half)
            if (index := left << half | right) < size:
                yield index
