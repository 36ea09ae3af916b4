"""Microbatches, whose contents follow from the seed and their number alone."""

import hashlib
import mmap
from pathlib import Path

import numpy
import torch

_MOST_HELD_OUT = 64
_FEISTEL_ROUNDS = 4


class Data:
    """A memory-mapped file of tokens, cut into sequences, of which a few are held out.

    Each sequence has `seq_len + 1` tokens: the inputs, and the last input's label.
    """

    def __init__(
        self, path: Path, batch_size: int, seq_len: int, seed: int, token_bytes: int = 1
    ) -> None:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._tokens = numpy.frombuffer(mapped, f"u{token_bytes}")
        self._batch_size, self._seq_len, self._seed = batch_size, seq_len, seed
        sequences = (len(self._tokens) - 1) // seq_len
        self._held_out = max(1, min(_MOST_HELD_OUT, sequences // 20))
        # The last of every `_stride` sequences is held out, so that they sample the whole file.
        self._stride = sequences // self._held_out
        self.epoch_sequences = sequences - self._held_out

    def microbatch(self, number: int, rank: int = 0, ranks: int = 1) -> torch.Tensor:
        """One rank's share of a microbatch's sequences."""
        share = self._batch_size // ranks
        first = number * self._batch_size + rank * share
        return self._gather([self._sequence(position) for position in range(first, first + share)])

    def held_out(self) -> torch.Tensor:
        return self._gather([(i + 1) * self._stride - 1 for i in range(self._held_out)])

    def _sequence(self, position: int) -> int:
        epoch, offset = divmod(position, self.epoch_sequences)
        index = _permute(offset, self.epoch_sequences, f"{self._seed} {epoch}")
        return index + min(index // (self._stride - 1), self._held_out)

    def _gather(self, sequences: list[int]) -> torch.Tensor:
        starts = (sequence * self._seq_len for sequence in sequences)
        rows = [self._tokens[start : start + self._seq_len + 1] for start in starts]
        return torch.from_numpy(numpy.array(rows, numpy.int64))


def _permute(index: int, size: int, key: str) -> int:
    """A permutation of range(size) that needs no table: a Feistel network, with cycle walking."""
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            mixed = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(mixed) & mask)
        if (index := left << half | right) < size:
            return index
