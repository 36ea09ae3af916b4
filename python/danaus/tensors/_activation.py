"""Making a mesh the place where torch runs."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_iter

from danaus import _actor
from danaus.actor import ProcMesh, _pickling
from danaus.mesh import Point
from danaus.tensors._dispatch import dispatch
from danaus.tensors._kernels import Lookup
from danaus.tensors._places import Ambient, Handle, Memory, Place, entry, issue, layout_of, place_of
from danaus.tensors._specs import Spec
from danaus.tensors._streams import ambient
from danaus.tensors._tensor import Tensor, wrap


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's guard against its own compiler would cost more than an operation does."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return dispatch(func, args, kwargs or {})


class _Interception(threading.local):
    """Torch's switches belong to a thread, whose tasks may leave their blocks in any order."""

    depth = 0

    def __enter__(self) -> None:
        if not self.depth:
            with ExitStack() as stack:
                stack.enter_context(_Mode())  # type: ignore[no-untyped-call]
                stack.enter_context(torch._C.DisableTorchFunctionSubclass())
                # Backward must see this thread's active mesh, and has no kernels to overlap.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                # So `torch.tensor(data, device=...)` leaves the move to the procs.
                stack.callback(
                    torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors()
                )
                torch._C._set_only_lift_cpu_tensors(True)
                self._switches = stack.pop_all()
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
        if not self.depth:
            self._switches.close()


_interception = _Interception()


@contextmanager
def working_at(place: Place) -> Iterator[None]:
    token = ambient.set(Ambient(place.stream, place))
    try:
        with _interception:
            yield
    finally:
        ambient.reset(token)


@contextmanager
def activate(procs: ProcMesh) -> Iterator[None]:
    _actor.set_codec(pickle.dumps, _pickling.dumps, _load_locally)
    with working_at(place_of(procs, ambient.get().stream)):
        yield


def _load_locally(data: Any, **buffers: Any) -> Any:
    """The tensors in a message are local, even if it is read while a mesh is active."""
    if ambient.get().place is None:
        return pickle.loads(data, **buffers)
    with no_mesh.activate():
        return pickle.loads(data, **buffers)


def call_beside_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With no mesh active, the tensors that torch makes for its own use go to the arguments'."""
    with torch._C.DisableTorchFunctionSubclass():
        stream, place = ambient.get()
        if place is not None or getattr(function, "__name__", "") in ("__get__", "__set__"):
            return function(*args, **kwargs)
        candidates = args[:1] if args and type(args[0]) is Tensor else tree_iter((args, kwargs))
        first = next((each for each in candidates if type(each) is Tensor), None)
        if first is None:
            return function(*args, **kwargs)
        with working_at(first._handle.memory.place.on(stream)):
            return function(*args, **kwargs)


class _NoMesh:
    def activate(self) -> AbstractContextManager[None]:
        """Within it, torch makes local tensors again."""
        return _locally()


@contextmanager
def _locally() -> Iterator[None]:
    token = ambient.set(Ambient(ambient.get().stream, None))
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        ambient.reset(token)


no_mesh = _NoMesh()


def get_active_mesh() -> ProcMesh:
    place = ambient.get().place
    if place is None:
        raise ValueError("no mesh is active: use `with procs.activate():`")
    return place.mesh


def rank_tensor(procs: ProcMesh, dim: str | Sequence[str]) -> Tensor:
    labels = [dim] if isinstance(dim, str) else dim
    by_rank = dict.fromkeys(procs._shape._ranks, 0)
    for position, rank in enumerate(procs._shape._ranks):
        point = Point(position, procs.extent)
        for label in labels:
            by_rank[rank] = by_rank[rank] * procs.extent[label] + point[label]
    place = place_of(procs, ambient.get().stream)
    handle = Handle(layout_of(Spec.contiguous((), torch.int64, torch.device("cpu"))), Memory(place))
    issue(entry(place, Lookup(by_rank).recipe(), (), (handle,)))
    return wrap(handle)
