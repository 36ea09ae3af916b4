"""The state that a replica registers, and how it becomes parcels and back.

The shared parcel holds only tensors, in an order that does not depend on any replica's history, so
it is equal on all donors. The local parcel holds the other tensors and, last, the pickled outline
of everything. In both, the tensors that are healed in place come first.
"""

import enum
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from danaus import _heal
from danaus.ft._tensors import (
    Landing,
    buffers_of,
    bytes_of,
    from_bytes,
    shard,
    sharded,
    sharding,
    witness_of,
)

# Counters and rates are no larger than this.
_SMALL_BYTES = 256


class Parcel(enum.IntEnum):
    """What a donor can publish at each number of commits, in the order of their keys."""

    RESULT = 0
    """The reduced result of the commit that led here."""
    LOCAL = 1
    SHARED = 2
    RECENT = 3
    """LOCAL without its large tensors."""

    def key(self, commits: int) -> int:
        return commits * len(Parcel) + self


class StaleError(Exception):
    """RECENT refers to a tensor that the earlier snapshot lacks."""


@dataclass(frozen=True)
class _Entry:
    load: Callable[[Any], object]
    save: Callable[[], Any]
    shared: bool


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (type(value) in (torch.Tensor, torch.nn.Parameter) or sharding(value) is not None)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )


def _walk(tree: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if _is_dense(tree):
        yield path, tree
    elif isinstance(tree, Mapping):
        for key, value in tree.items():
            # The repr of any other key may differ between replicas.
            if isinstance(key, str | int):
                yield from _walk(value, f"{path}[{key!r}]")
    elif isinstance(tree, list | tuple):
        for index, value in enumerate(tree):
            yield from _walk(value, f"{path}[{index}]")


def _found_in(trees: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return sorted(_walk(trees, ""), key=lambda found: found[0])


class _Packer:
    """Pickles trees, with each tensor left as a reference to a part of a parcel."""

    def __init__(self, shared: Mapping[str, Any], local: Mapping[str, Any], recent: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        self._recent = recent
        self._shared = {id(tensor): i for i, (_, tensor) in enumerate(_found_in(shared))}
        self._paths = {id(tensor): path for path, tensor in _found_in(local)}
        self._packed: dict[int, int] = {}

    def pack(self, tree: Any, shared: bool) -> bytes:
        refer = self._refer

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                return refer(value, shared) if _is_dense(value) else None

        stream = io.BytesIO()
        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(tree)
        return stream.getvalue()

    def _refer(self, tensor: torch.Tensor, shared: bool) -> tuple[Any, ...]:
        local, path = shard(tensor), self._paths.get(id(tensor))
        if shared and id(tensor) in self._shared:
            parcel, index = Parcel.SHARED, self._shared[id(tensor)]
        elif self._recent and path and local.nbytes > _SMALL_BYTES:
            parcel, index = None, 0
        else:
            parcel, index = Parcel.LOCAL, self._packed.setdefault(id(tensor), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(tensor)
        return parcel, index, path, local.dtype, local.shape, local.device.type, sharding(tensor)


class State:
    def __init__(self) -> None:
        self._tensors: dict[bool, dict[str, torch.Tensor]] = {True: {}, False: {}}
        self._entries: dict[str, _Entry] = {}

    def __bool__(self) -> bool:
        return bool(self._entries or self._tensors[True] or self._tensors[False])

    @property
    def has_local_trees(self) -> bool:
        return any(not entry.shared for entry in self._entries.values())

    def add_tensors(self, tensors: Mapping[str, torch.Tensor], shared: bool) -> None:
        for name, tensor in tensors.items():
            if name in self._tensors[not shared]:
                raise ValueError(f"the tensor {name!r} cannot be both shared and local")
            if not _is_dense(tensor):
                raise TypeError(f"{name!r} is not a dense tensor, so it cannot be healed in place")
        self._tensors[shared] = dict(sorted({**self._tensors[shared], **tensors}.items()))

    def add(
        self, key: str, load: Callable[[Any], object], save: Callable[[], Any], shared: bool
    ) -> None:
        if key in self._entries:
            raise ValueError(f"the state {key!r} is already registered")
        self._entries[key] = _Entry(load, save, shared)

    def in_place(self, shared: bool) -> list[torch.Tensor]:
        return list(self._tensors[shared].values())

    def tensors(self, shared: bool) -> list[torch.Tensor]:
        return self.in_place(shared) + [tensor for _, tensor in _found_in(self._save(shared))]

    def digest(self) -> int | None:
        tensors = self.tensors(shared=True)
        return _heal.checksum([witness_of(tensor) for tensor in tensors]) if tensors else None

    def local_parts(self, recent: bool = False) -> list[Any]:
        tensors, outline = self.outline(recent)
        in_place = [] if recent else self.in_place(shared=False)
        return [*buffers_of(in_place + tensors), outline]

    def outline(self, recent: bool = False) -> tuple[list[torch.Tensor], bytes]:
        shared, local = {} if recent else self._save(shared=True), self._save(shared=False)
        packer = _Packer(shared, local, recent)
        trees = {}
        for key, tree in (shared | local).items():
            try:
                trees[key] = packer.pack(tree, key in shared)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TypeError(f"the state {key!r} cannot be sent to a peer: {error}") from error
        return packer.tensors, pickle.dumps((self._layout(), trees))

    def read_outline(self, landing: Landing) -> dict[str, bytes]:
        """Gives each key's pickled tree, once sure that the donor registered what we did."""
        outline: tuple[dict[str, str], dict[str, bytes]] = pickle.loads(bytes_of(landing.last))
        theirs, trees = outline
        ours = self._layout()
        for name in sorted(ours.keys() | theirs.keys()):
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"replicas must register the same state, but {name} is"
                    f" {ours.get(name, 'missing')} here and"
                    f" {theirs.get(name, 'missing')} on the donor"
                )
        return trees

    def load(self, trees: Mapping[str, Any]) -> None:
        for key, entry in self._entries.items():
            if key in trees:
                entry.load(trees[key])

    def reload_local(self, trees: Mapping[str, Any]) -> None:
        # A user's tree may hold a stale copy of something shared, such as the outer optimizer.
        shared = self._save(shared=True)
        self.load(trees)
        self.load(shared)

    def bookmark(self) -> Callable[[], None]:
        """Gives a function that loads the local trees as they are now. It copies no tensor."""
        return partial(self.reload_local, self._save(shared=False))

    def unpack(
        self,
        trees: Mapping[str, bytes],
        parts: Mapping[Parcel, list[torch.Tensor]],
        earlier: dict[str, torch.Tensor],
    ) -> dict[str, Any]:
        """Unpickles the trees whose parcels are in `parts`. `earlier` keeps local tensors by path,
        from one call to the next."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> torch.Tensor:
                parcel, index, path, dtype, shape, device, how = reference
                if parcel is not None:
                    local = from_bytes(parts[parcel][index], dtype, shape).to(device)
                elif path in earlier and (earlier[path].dtype, earlier[path].shape) == (
                    dtype,
                    shape,
                ):
                    local = earlier[path]
                else:
                    raise StaleError(path)
                if path:
                    earlier[path] = local
                return sharded(local, how)

        return {
            key: Unpickler(io.BytesIO(tree)).load()
            for key, tree in trees.items()
            if Parcel.SHARED in parts or not self._entries[key].shared
        }

    def _save(self, shared: bool) -> dict[str, Any]:
        return {key: entry.save() for key, entry in self._entries.items() if entry.shared == shared}

    def _layout(self) -> dict[str, str]:
        kinds = {True: "shared", False: "local"}
        layout = {f"the state {key!r}": kinds[e.shared] for key, e in self._entries.items()}
        for shared, tensors in self._tensors.items():
            for name, tensor in tensors.items():
                shape = tuple(shard(tensor).shape)
                layout[f"the tensor {name!r}"] = f"{kinds[shared]} {tensor.dtype} {shape}"
        return layout
