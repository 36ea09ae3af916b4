"""Defining actors: the base class, the decorators, and what a caller needs to know of a class."""

from __future__ import annotations

import builtins
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import cached_property, lru_cache
from types import FunctionType, MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    cast,
    overload,
)

from danaus.actor._pickling import dumps_whole

if TYPE_CHECKING:
    from danaus.actor._channel import Port
    from danaus.actor._endpoint import Endpoint
    from danaus.actor._future import Future
    from danaus.mesh import Extent

P = ParamSpec("P")
R = TypeVar("R")


class Actor:
    """The base class of actors. A subclass may define these hooks:

    - `__supervise__(self, failure) -> bool`, for a failure in a mesh that it spawned;
    - `__cleanup__(self, exc)`, when it stops or fails;
    - `_handle_undeliverable_message(self, message) -> bool`.
    """

    @cached_property
    def logger(self) -> logging.Logger:
        return logging.getLogger(type(self).__name__)

    if TYPE_CHECKING:
        # `spawn` gives its mesh the type of the actors' class, so that calls are checked.
        @property
        def initialized(self) -> Future[None]: ...
        @property
        def sizes(self) -> dict[str, int]: ...
        @property
        def extent(self) -> Extent: ...
        def stop(self, reason: str = ...) -> Future[None]: ...
        def slice(self, /, **dims: int | builtins.slice) -> Self: ...
        def split(self, /, **parts: Sequence[str] | int) -> Self: ...
        def flatten(self, name: str) -> Self: ...
        def rename(self, /, **names: str) -> Self: ...
        def size(self, dim: str | Sequence[str] | None = None) -> int: ...
        def __len__(self) -> int: ...


class EndpointProperty(Generic[P, R]):
    """A method that callers reach through a mesh. Within its actor it is an ordinary method."""

    def __init__(
        self,
        method: Callable[..., Any],
        explicit_port: bool,
        instrument: bool,
        concurrent: bool,
        propagate: Any = None,
    ) -> None:
        if isinstance(method, EndpointProperty):
            raise ValueError("a method takes only one of @endpoint and @concurrent_endpoint")
        if not callable(method):
            raise TypeError(f"an endpoint must be a method, not {method!r}")
        self._method = method
        self.explicit_port = explicit_port
        self.instrument = instrument
        self.concurrent = concurrent
        self.propagate = propagate
        self.is_async = inspect.iscoroutinefunction(method)
        self.__doc__ = method.__doc__
        if concurrent and not self.is_async:
            raise ValueError(f"@concurrent_endpoint needs an async def, and {method} is not one")

    @property
    def __isabstractmethod__(self) -> bool:
        return getattr(self._method, "__isabstractmethod__", False)

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> Endpoint[P, R]: ...

    else:

        def __get__(self, instance, owner=None):
            return self if instance is None else MethodType(self._method, instance)


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...


class _PortDecorator(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], Awaitable[None] | None], /
    ) -> EndpointProperty[P, R]: ...


class _EndpointDecorator:
    def __init__(self, concurrent: bool, doc: str) -> None:
        self._concurrent = concurrent
        self.__doc__ = doc

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R]) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(
        self, *, explicit_response_port: Literal[True], propagate: Any = ..., instrument: bool = ...
    ) -> _PortDecorator: ...
    @overload
    def __call__(
        self,
        *,
        explicit_response_port: Literal[False] = ...,
        propagate: Any = ...,
        instrument: bool = ...,
    ) -> _Decorator: ...
    def __call__(
        self,
        method: Any = None,
        *,
        propagate: Any = None,
        explicit_response_port: bool = False,
        instrument: bool = True,
    ) -> Any:
        def decorate(method: Callable[..., Any]) -> EndpointProperty[..., Any]:
            return EndpointProperty(
                method, explicit_response_port, instrument, self._concurrent, propagate
            )

        return decorate if method is None else decorate(method)


endpoint = _EndpointDecorator(
    False,
    """Makes a method callable through a mesh. The actor handles one message at a time.

    With `explicit_response_port`, the method gets a `Port` ahead of the caller's arguments, and
    answers through it at any time. With `instrument`, each invocation is an OpenTelemetry span.
    `propagate` tells `rref` the shapes of the results, as for `danaus.tensors.remote`.
    """,
)
concurrent_endpoint = _EndpointDecorator(
    True, "As `endpoint`, for an `async def` that runs as a task while the actor moves on."
)


class Method(NamedTuple):
    """What travels with a mesh in place of its class, which a holder may be unable to import."""

    parameters: str
    is_endpoint: bool
    explicit_port: bool
    propagate: bytes | str | None = None


def pack_propagate(propagate: Any) -> bytes | str | None:
    """A function is pickled, so that only a caller of `rref` has to be able to load it."""
    return dumps_whole(propagate) if callable(propagate) else cast("str | None", propagate)


def _parameters(function: Callable[..., Any]) -> str:
    """As source, without `self`, annotations or the values of defaults."""
    try:
        parameters = inspect.signature(MethodType(function, Actor)).parameters.values()
    except (TypeError, ValueError):
        return "*args, **kwargs"
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else 0)
        for p in parameters
    ]
    return str(inspect.Signature(bare))[1:-1]


@lru_cache(maxsize=1024)
def argument_checker(title: str, parameters: str) -> Callable[..., None]:
    """A function that does nothing. Calling it is 30 times as fast as `Signature.bind`."""
    checker: Callable[..., None] = eval(f"lambda {parameters}: None", {})
    checker.__qualname__ = title
    return checker


class Interface:
    """The checked outline of an actor class."""

    def __init__(self, cls: type[Actor]) -> None:
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise ValueError(f"cannot spawn {cls!r}: it is not a subclass of Actor")
        attributes = {k: v for base in reversed(cls.__mro__) for k, v in vars(base).items()}
        self.endpoints = {k: v for k, v in attributes.items() if isinstance(v, EndpointProperty)}
        self.functions = {k: v for k, v in attributes.items() if isinstance(v, FunctionType)}
        self.is_async = self._is_async(cls)
        self.check_init = argument_checker(
            cls.__name__, "" if cls.__init__ is object.__init__ else _parameters(cls.__init__)
        )

    def _is_async(self, cls: type) -> bool:
        kinds = {name: marked.is_async for name, marked in self.endpoints.items()}
        if cleanup := getattr(cls, "__cleanup__", None):
            kinds["__cleanup__"] = inspect.iscoroutinefunction(cleanup)
        if inspect.iscoroutinefunction(getattr(cls, "__supervise__", None)):
            kinds["__supervise__"] = True
        if len(set(kinds.values())) > 1:
            raise ValueError(
                f"{cls.__name__} mixes async and sync endpoints or hooks: "
                f"{[name for name in kinds if kinds[name]]} are async, "
                f"but {[name for name in kinds if not kinds[name]]} are sync"
            )
        return any(kinds.values())

    def methods(self) -> dict[str, Method]:
        plain = {k: v for k, v in self.functions.items() if not k.startswith("__")}
        return {name: Method(_parameters(v), False, False) for name, v in plain.items()} | {
            name: Method(_parameters(e._method), True, e.explicit_port, pack_propagate(e.propagate))
            for name, e in self.endpoints.items()
        }

    def filenames(self) -> set[str]:
        functions = [*self.functions.values(), *(e._method for e in self.endpoints.values())]
        return {f.__code__.co_filename for f in functions if isinstance(f, FunctionType)}
