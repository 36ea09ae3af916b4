"""Functions that run on the procs of a mesh, on their own tensors."""

from __future__ import annotations

import functools
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, Generic, ParamSpec, TypeVar, overload

from danaus.actor import Future, Port
from danaus.actor._endpoint import Sendable
from danaus.mesh import ValueMesh
from danaus.tensors._activation import no_mesh
from danaus.tensors._engine import Target
from danaus.tensors._fetch import one_shard
from danaus.tensors._functions import Function, Signature, TryFunction
from danaus.tensors._packing import Outline, Packed, pack
from danaus.tensors._places import (
    Handle,
    Place,
    check_place,
    claim_for_writing,
    entry,
    issue,
    question,
    refuse_on_tape,
    tape,
)
from danaus.tensors._plans import fakes
from danaus.tensors._streams import place_for
from danaus.tensors._tensor import Tensor, interned, new_handles, wrap

P = ParamSpec("P")
R = TypeVar("R")

Propagate = Callable[..., Any] | str | None

_ANY_VALUE = Function(None).recipe()
_NO_VALUE = Function(()).recipe()
_MAX_SIGNATURES = 256
_only = itemgetter(0)
# Our own generator, so that `choose` neither follows nor disturbs the program's seed.
_chance = random.SystemRandom()


def check_propagate(propagate: Propagate) -> None:
    if not (callable(propagate) or propagate in (None, "cached", "inspect")):
        raise ValueError(f"propagate is {propagate!r}: give a function, 'inspect' or 'cached'")


def predict(propagate: Propagate, args: Any, kwargs: Any) -> Signature:
    """What `propagate`, a function or "inspect", says of a call."""
    if not callable(propagate):
        return Signature.observe([], lambda: None)
    outline, tensors = Outline.of((args, kwargs), Tensor)
    with no_mesh.activate(), fakes([tensor._handle for tensor in tensors]) as inputs:
        fake_args, fake_kwargs = outline.fill(inputs)
        return Signature.observe(inputs, lambda: propagate(*fake_args, **fake_kwargs))


def expose(handles: list[Handle], writes: tuple[int, ...] = ()) -> None:
    """The user's code is to get these tensors, and may write to more of them than it says."""
    claim_for_writing([handles[index].memory for index in writes])
    for handle in handles:
        handle.memory.constant = None


class _Request:
    """One call of a remote function, checked."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        # The arguments come first, so that their tensors have the same indices in `predict`.
        self.packed: Packed
        self.packed, tensors = pack(((args, kwargs), function), Tensor)
        self.handles = [tensor._handle for tensor in tensors]
        place = place_for(self.handles)
        if place is None:
            raise ValueError("a remote function needs an active mesh, or a distributed tensor")
        check_place(self.handles, place)
        self.place: Place = place

    def question(self) -> Any:
        refuse_on_tape("get a function's result")
        expose(self.handles)
        return question(_ANY_VALUE, self.handles, self.packed)

    def chosen(self) -> tuple[int, Target]:
        position = _chance.randrange(len(self.place.ranks))
        return position, self.place.only([self.place.ranks[position]])

    def issue(self, target: Target, recipe: bytes, outputs: list[Handle]) -> None:
        issue(entry(target, recipe, self.handles, outputs, self.packed))
        # It may have effects of its own, which a program that ends now still expects.
        target.engine.flush_unless_held()


class Remote(Sendable[R], Generic[P, R]):
    """A function for the procs of the active mesh. It runs in order with the active stream."""

    def __init__(self, function: Callable[P, R] | str, propagate: Propagate) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote needs a function or its dotted name, not {function!r}")
        check_propagate(propagate)
        if callable(function):
            functools.update_wrapper(self, function, updated=())
        self._function = function
        self._propagate = propagate
        self._name = getattr(function, "__name__", str(function))
        self._signatures: dict[Any, Signature] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._propagate)

    def __repr__(self) -> str:
        return f"remote({self._name})"

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs it on every proc, and gives the tensors that it returns as distributed tensors."""
        request = _Request(self._function, args, kwargs)
        if self._propagate in (None, "cached"):
            signature = self._try_once(request, pack((args, kwargs), Tensor)[0])
        else:
            signature = predict(self._propagate, args, kwargs)
        expose(request.handles, signature.writes)
        outputs = new_handles(interned(signature.results), request.handles, request.place)
        step = Function(tuple(spec for spec, _ in signature.results), signature.writes)
        request.issue(request.place, step.recipe(), outputs)
        result: R = signature.outline.fill(map(wrap, outputs), plain=True)
        return result

    __call__ = rref

    def _try_once(self, request: _Request, arguments: Packed) -> Signature:
        specs = tuple(handle.layout.spec for handle in request.handles)
        key = (hashlib.sha256(arguments[0]).digest(), specs)
        if key not in self._signatures:
            # The tensors of a recording do not exist yet.
            inputs = request.handles if tape.get() is None else []
            asked = question(TryFunction(specs).recipe(), inputs, request.packed)
            place = request.place
            signature, error = place.engine.ask(
                one_shard(place, {}), asked, self._name, _only
            )._wait()
            if error:
                raise error
            if len(self._signatures) >= _MAX_SIGNATURES:
                self._signatures.clear()
            self._signatures[key] = signature
        return self._signatures[key]

    def _ask(self, request: _Request, target: Target, combine: Callable[[Any], Any]) -> Future[Any]:
        return target.engine.ask(target, request.question(), self._name, combine)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Runs it on every proc, and brings back what it returns."""
        request = _Request(self._function, args, kwargs)
        shape = request.place.mesh._shape
        return self._ask(request, request.place, functools.partial(ValueMesh, shape))

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Runs it on the only proc."""
        request = _Request(self._function, args, kwargs)
        if len(mesh := request.place.mesh) != 1:
            raise ValueError(
                f"call_one needs a mesh of 1 proc, not {mesh}: use call or call_on_shard_and_fetch"
            )
        return self._ask(request, request.place, _only)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Runs it on one proc, picked uniformly at random."""
        request = _Request(self._function, args, kwargs)
        return self._ask(request, request.chosen()[1], _only)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Runs it on every proc, and gives a future for each result, in order of arrival."""
        request = _Request(self._function, args, kwargs)
        return iter(request.place.engine.ask_each(request.place, request.question(), self._name))

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Runs it on every proc, which log its exceptions."""
        self._send(args, kwargs, None, "all")

    def _send(self, args: Any, kwargs: Any, port: Port[R] | None, selection: str) -> None:
        request = _Request(self._function, args, kwargs)
        first, target = (0, request.place) if selection == "all" else request.chosen()
        if port is None:
            expose(request.handles)
            request.issue(target, _NO_VALUE, [])
        else:
            target.engine.ask_for(target, request.question(), self._name, port, first)


@overload
def remote(fn: Callable[P, R], *, propagate: Propagate = None) -> Remote[P, R]: ...
@overload
def remote(fn: str, *, propagate: Propagate = None) -> Remote[..., Any]: ...
@overload
def remote(*, propagate: Propagate = None) -> Callable[[Callable[P, R]], Remote[P, R]]: ...
def remote(fn: Any = None, *, propagate: Propagate = None) -> Any:
    """Wraps a function, or its dotted name, to run on the procs of the active mesh.

    `propagate` tells the controller what the function returns. A function is called in its place,
    on fake tensors. "inspect" means that it returns no tensors. With None or "cached", the first
    call with each signature is also tried on copies, in one proc, while the controller waits.
    """
    if fn is None:
        return functools.partial(Remote, propagate=propagate)
    return Remote(fn, propagate)


def call_on_shard_and_fetch(
    fn: Remote[..., R], /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
) -> Future[R]:
    """Runs a remote function on one proc, by default the first, and brings back what it returns."""
    if not isinstance(fn, Remote):
        raise TypeError(f"expected a function that `remote` has wrapped, not {fn!r}")
    request = _Request(fn._function, args, kwargs)
    return fn._ask(request, one_shard(request.place, shard or {}), _only)
