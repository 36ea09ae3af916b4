"""A state dict as a list of byte strings, in the form that healing uses."""

from collections.abc import Sequence
from typing import Any

import torch

from danaus.ft._state import Parcel, State
from danaus.ft._tensors import Landing, bytes_of, shard

_KEY = "checkpoint"


def _holding(tree: Any) -> State:
    state = State()
    state.add(_KEY, lambda _: None, lambda: tree, shared=False)
    return state


def to_parts(tree: Any) -> list[Any]:
    return _holding(tree).local_parts()


class Arrival:
    """Receives the parts, straight into the tensors of `target` if there is one."""

    def __init__(self, target: Any = None) -> None:
        self._state = _holding(target)
        self._targets = self._state.outline()[0]
        self._landing = Landing(self._targets)

    def allocate(self, sizes: Sequence[int]) -> list[Any]:
        room = [shard(tensor).nbytes for tensor in self._targets]
        if room and room != list(sizes[:-1]):
            raise ValueError("the checkpoint's tensors are not those of this replica's state dict")
        return self._landing.allocate(sizes)

    def tree(self) -> Any:
        self._landing.settle()
        filled = [torch.from_numpy(bytes_of(tensor)) for tensor in self._targets]
        parts = {Parcel.LOCAL: filled + self._landing.rest, Parcel.SHARED: []}
        return self._state.unpack(self._state.read_outline(self._landing), parts, {})[_KEY]
