"""Spans and meters, through the OpenTelemetry API. They do nothing until an SDK is set up.

OpenTelemetry is imported on first use, so a proc that records nothing does not pay for it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from danaus import __version__

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from opentelemetry.metrics import Meter
    from opentelemetry.trace import Span, Tracer

F = TypeVar("F", bound=Callable[..., Any])

_meter: Meter | None = None


def _tracer() -> Tracer:
    from opentelemetry import trace

    return trace.get_tracer("danaus", __version__)


def span(name: str) -> AbstractContextManager[Span]:
    """A context manager that records its block as a span."""
    return _tracer().start_as_current_span(name)


def endpoint_span(actor_name: str, method: str) -> AbstractContextManager[Span]:
    return _tracer().start_as_current_span(method, attributes={"danaus.actor": actor_name})


@overload
def traced(fn: F, *, name: str | None = None) -> F: ...
@overload
def traced(fn: None = None, *, name: str | None = None) -> Callable[[F], F]: ...
def traced(fn: F | None = None, *, name: str | None = None) -> F | Callable[[F], F]:
    """Records each call of a sync or async function as a span, by default under its own name."""
    from inspect import iscoroutinefunction

    def decorate(function: F) -> F:
        label = name or function.__name__

        def run(*args: Any, **kwargs: Any) -> Any:
            with span(label):
                return function(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with span(label):
                return await function(*args, **kwargs)

        return cast(F, wraps(function)(run_async if iscoroutinefunction(function) else run))

    return decorate if fn is None else decorate(fn)


def get_meter() -> Meter:
    """The process's meter, which makes counters and histograms."""
    global _meter
    if _meter is None:
        from opentelemetry import metrics

        _meter = metrics.get_meter("danaus", __version__)
    return _meter
