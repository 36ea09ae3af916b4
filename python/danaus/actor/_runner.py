"""An actor's life on its own thread: construction, messages, supervision, clean-up.

The steps are coroutines, so that both kinds of actor share them. For a sync actor none of them
ever suspends, and no event loop runs.
"""

from __future__ import annotations

import inspect
import linecache
import pickle
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from danaus import _actor, _debug_hook, _settings, _telemetry
from danaus.actor import _escort
from danaus.actor._actor_mesh import Birth
from danaus.actor._channel import Port
from danaus.actor._context import Context, Identity, Instance, current
from danaus.actor._definition import EndpointProperty
from danaus.actor._errors import (
    Account,
    ActorError,
    SupervisionError,
    format_traceback,
    whereabouts,
)
from danaus.actor._future import Future
from danaus.actor._ids import ActorId
from danaus.actor._members import Callee, Replies, nothing
from danaus.actor._watchdog import Vigil
from danaus.errors import ClosedError
from danaus.mesh import Point, Shape

# Spans cost nothing until the program has loaded this.
TRACER = "opentelemetry.trace"
_HANDLERS = 1024
_NO_SPAN = nullcontext()
_NO_ARGUMENTS: tuple[Any, Any] = ((), {})

_finished = WeakSet[threading.Thread]()


def await_finished(seconds: float) -> None:
    """Lets actors that have ended free their state. A thread that is freeing a tensor as the
    interpreter ends would abort the process."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread in _finished:
            thread.join(max(deadline - time.monotonic(), 0))


class Handler(NamedTuple):
    """One endpoint, as called through one slice. `Port.serve` reads the first three fields."""

    method: Callable[..., Any]
    context: Context
    name: str
    explicit_port: bool
    is_async: bool
    concurrent: bool
    instrument: bool


class Runner:
    def __init__(self, spawn: _actor.Message, birth: Birth) -> None:
        members, rank = birth.members, Point(spawn.rank, birth.members.extent)
        self._spawn: _actor.Message | None = spawn
        self._port = spawn.actor
        self._members = members
        actor_id = ActorId(members.name, *self._port.address)
        identity = Identity(actor_id, members.kind, rank, birth.creator, members.chain(rank.rank))
        self._instance = Instance(identity, birth.procs, self._port, self.fail)
        self._context = Context(self._instance, rank)
        self._actor: Any = None
        self._handlers: dict[bytes, Handler] = {}
        self._running: list[str] = []
        self._lock = threading.Lock()
        self._failure: Account | None = None
        self._children_gone: Future[None] | None = None
        self._ending = False
        self.vigil = Vigil("loading its class and arguments", "actor_spawn_max_idle", self._abandon)
        self._begin("__init__")
        for filename, lines in birth.sources.items():
            linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)

    def _drive(self) -> None:
        """Runs `_construct`, handles messages until `_ending`, and runs `_retire`."""
        raise NotImplementedError

    def _wake(self) -> None:
        """Makes `_drive` notice `_ending`. Called from any thread."""
        raise NotImplementedError

    async def _result(self, awaitable: Awaitable[Any]) -> Any:
        raise NotImplementedError

    def run(self, prepared: Future[None]) -> None:
        """The body of the actor's thread. `prepared` is the end of the proc's bootstrap."""
        current.set(self._context)
        try:
            if error := prepared.exception():
                self.fail(Account.of_event(self._instance, "bootstrap raised", str(error)))
            else:
                self._drive()
        except ClosedError:
            pass  # It was abandoned, or its process is ending.
        except BaseException as error:
            self._fail_in("the runtime", error)
        finally:
            self.vigil.end()
            _finished.add(threading.current_thread())
            self._finish()
            # These cycles would keep the actor and its port until the collector's next full pass.
            self._actor = None
            self._handlers.clear()
            self._instance._fail = _ignore

    def fail(self, account: Account) -> None:
        """Keeps the first cause, refuses further mail, and ends the actor. Safe from any thread."""
        with self._lock:
            self._failure = self._failure or account
        self._wind_down()
        self._ending = True
        self._wake()

    def _fail_in(self, place: str, error: BaseException) -> None:
        self.fail(Account.of_exception(self._instance, place, error))

    def _wind_down(self) -> Future[None]:
        with self._lock:
            if self._children_gone is None:
                call = self._port.wind_down(self._failure and self._failure.to_cause())
                self._children_gone = Replies(call, Callee(self._members, "stop"), nothing)
            return self._children_gone

    def _finish(self) -> None:
        self._port.finish(self._failure and self._failure.to_cause())

    async def _retire(self) -> None:
        with suppress(SupervisionError):
            await self._result(self._wind_down())
        await self._settle_signals()
        await self._clean_up()

    async def _settle_signals(self) -> None:
        """A child may fail as it stops, and that must not go unheard (S1)."""
        while signal := self._port.receive(_actor.SIGNALS, 0):
            if signal.kind == _actor.FAILURE:
                await self._supervise(signal)

    def _construct(self) -> None:
        spawn, self._spawn = self._spawn, None
        assert spawn is not None
        self.vigil.enter(threading.get_ident())
        try:
            cls, args, kwargs = spawn.load(1)
            if not self.vigil.end():
                return
            self._actor = cls(*args, **kwargs)
            _end_debugging(None)
        except BaseException as error:
            _end_debugging(error)
            self._fail_in("__init__", error)
        finally:
            self.vigil.end()
            self._end("__init__")

    def _begin(self, activity: str) -> None:
        self._running.append(activity)
        self._port.set_activity(activity)

    def _end(self, activity: str) -> None:
        self._running.remove(activity)
        self._port.set_activity(self._running[-1] if self._running else None)

    def _handler(self, message: _actor.Message) -> Handler:
        header = message.part(0)
        handler = self._handlers.get(header)
        if handler is None:
            if len(self._handlers) >= _HANDLERS:
                self._handlers.clear()
            handler = self._handlers[header] = self._make_handler(*pickle.loads(header))
        return handler

    def _make_handler(
        self, name: str, layout: Any, explicit_port: bool, escorted: bool = False
    ) -> Handler:
        shape = Shape._of(layout)
        point = Point(shape._ranks.index(self._instance.rank.rank), shape.extent)
        marked = getattr(type(self._actor), name)
        if not isinstance(marked, EndpointProperty):
            marked = EndpointProperty(marked, explicit_port, instrument=True, concurrent=False)
        method: Callable[..., Any] = marked.__get__(self._actor)
        if escorted:
            method = partial(_escort.call_async if marked.is_async else _escort.call, method)
        return Handler(
            method,
            Context(self._instance, point),
            name,
            explicit_port,
            marked.is_async,
            marked.concurrent,
            marked.instrument,
        )

    async def _invoke(self, message: _actor.Message, handler: Handler) -> None:
        current.set(handler.context)
        self._begin(handler.name)
        try:
            args, kwargs = message.load(1) or _NO_ARGUMENTS
            if handler.explicit_port:
                args = (Port(message.reply_to, message.rank, once=False), *args)
            traced = handler.instrument and TRACER in sys.modules
            with _telemetry.endpoint_span(self._members.name, handler.name) if traced else _NO_SPAN:
                result = handler.method(*args, **kwargs)
                if handler.is_async:
                    result = await self._result(result)
            _end_debugging(None)
            if not handler.explicit_port:
                message.reply(result)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._raised(message, handler, error)
        finally:
            self._end(handler.name)

    def _raised(self, message: _actor.Message, handler: Handler, error: BaseException) -> None:
        _end_debugging(error)
        if isinstance(error, Exception) and message.reply_to and not handler.explicit_port:
            call = f"{self._members.name}.{handler.name}()"
            heading = f"Actor call {call} failed in {self._instance} {whereabouts()}."
            try:
                message.reply_error(ActorError(error, heading))
                return
            except Exception as unsent:
                error = unsent
        self._fail_in(handler.name, error)

    async def _supervise(self, signal: _actor.Message) -> None:
        failure = self._instance._owned.failure(signal)
        if self._failure:
            return
        current.set(self._context)
        hook = getattr(self._actor, "__supervise__", None)
        verdict = "its __supervise__ did not handle that" if hook else "it has no __supervise__"
        self._begin("__supervise__")
        try:
            handled = hook and hook(failure)
            if await self._result(handled) if inspect.isawaitable(handled) else handled:
                return
        except GeneratorExit:
            raise
        except BaseException as error:
            verdict = f"its __supervise__ raised:\n{format_traceback(error)}"
        finally:
            self._end("__supervise__")
        self.fail(failure._account.followed_by(f"Its owner {self._instance} failed too: {verdict}"))

    def _undelivered(self, signal: _actor.Message) -> None:
        hook = getattr(self._actor, "_handle_undeliverable_message", None)
        try:
            self._instance._undelivered(signal, hook)
        except BaseException as error:
            self._fail_in("_handle_undeliverable_message", error)

    async def _clean_up(self) -> None:
        hook = getattr(self._actor, "__cleanup__", None)
        if hook is None:
            return
        current.set(self._context)
        seconds = _settings.seconds("cleanup_timeout")
        # A thread, since the hook may block this one.
        cause = f"__cleanup__ timed out: it took longer than cleanup_timeout ({seconds:g} s)"
        timer = threading.Timer(seconds, self._abandon, (cause,))
        with suppress(RuntimeError):  # No thread can start while the interpreter exits.
            timer.start()
        self._begin("__cleanup__")
        try:
            result = hook(self._failure and SupervisionError(self._failure.report))
            if inspect.isawaitable(result):
                await self._result(result)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._fail_in("__cleanup__", error)
        finally:
            timer.cancel()

    def _abandon(self, cause: str, stack: str = "") -> None:
        """Ends the actor without its thread, which is stuck."""
        self.fail(Account.of_event(self._instance, cause, stack))
        self._finish()


def _ignore(_account: Account) -> None:
    """An actor that has ended cannot fail."""


def _end_debugging(error: BaseException | None) -> None:
    if _debug_hook.sessions:
        _debug_hook.invocation_ended(error)
