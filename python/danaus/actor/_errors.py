"""What a failure looks like to callers, to owners and on the wire."""

from __future__ import annotations

import os
import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from danaus import _actor
from danaus.actor._pickling import dumps_whole
from danaus.errors import FullError, TooBigError

_RUNTIME = os.path.dirname(__file__)


def format_traceback(error: BaseException) -> str:
    """With its cause and context, and without the frames that called the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_RUNTIME):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def one_line(error: BaseException) -> str:
    try:
        text = str(error).partition("\n")[0]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def whereabouts() -> str:
    return f"(host {os.uname().nodename}, pid {os.getpid()})"


class ActorError(Exception):
    """An endpoint raised `exception`. The actor lives on."""

    def __init__(
        self, exception: BaseException, message: str = "A remote actor call has failed."
    ) -> None:
        super().__init__(f"{message}\n{format_traceback(exception).rstrip()}")
        self.exception = exception
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # The text must arrive even if the exception cannot be pickled, or cannot be unpickled.
        pickled = b""
        with suppress(Exception):
            pickled = dumps_whole(self.exception)
        return _load_actor_error, (str(self), self.message, pickled, one_line(self.exception))


def _load_actor_error(text: str, message: str, pickled: bytes, summary: str) -> ActorError:
    error = ActorError.__new__(ActorError)
    error.args = (text,)
    error.message = message
    try:
        error.exception = pickle.loads(pickled)
    except Exception:
        error.exception = RuntimeError(summary)
    return error


class SupervisionError(RuntimeError):
    """A call reached an actor that has failed or stopped. `endpoint` names the call."""

    def __init__(self, message: str = "", endpoint: str | None = None) -> None:
        super().__init__(message)
        self.endpoint = endpoint


def refusal(receiver: str, error: FullError | TooBigError) -> Exception:
    """Adds what the node cannot know: who was addressed, and which settings apply."""
    full = isinstance(error, FullError)
    settings = "mailbox_bytes and message_delivery_timeout" if full else "codec_max_frame_length"
    return type(error)(f"nothing was sent to {receiver}: {error} (see {settings})")


def encode(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


class Account(NamedTuple):
    """Why something ended. All but `report` stay those of the first cause (S1)."""

    report: str
    pid: int
    signal: int
    cause: str
    traceback: str
    stderr_tail: str

    @staticmethod
    def of_event(subject: object, cause: str, trace: str = "") -> Account:
        """Of something that happened in this process."""
        report = f"{subject} {whereabouts()} failed: {cause}\n{trace}".rstrip()
        return Account(report, os.getpid(), 0, cause, trace, "")

    @staticmethod
    def of_exception(subject: object, place: str, error: BaseException) -> Account:
        cause = f"{place} raised {one_line(error)}"
        return Account.of_event(subject, cause, format_traceback(error))

    @staticmethod
    def of_cause(subject: str, cause: _actor.Cause) -> Account:
        kind, text, detail = cause[0], *(part.decode(errors="replace") for part in cause[1:])
        if kind == _actor.FAILED and detail:
            report = text
        else:
            verbs = {_actor.STOPPED: "was stopped", _actor.DIED: "died", _actor.FAILED: "failed"}
            report = f"{subject} {verbs.get(kind, 'cannot be reached')}: {text}".rstrip()
        if not detail:
            return Account(report, 0, 0, text.partition("\n")[0], "", "")
        pid, signal, *texts = detail.split("\0")
        return Account(report, int(pid), int(signal), *texts)

    def to_cause(self) -> _actor.Cause:
        detail = b"\0".join(encode(str(field)) for field in self[1:])
        return _actor.FAILED, encode(self.report), detail

    def followed_by(self, line: str) -> Account:
        return self._replace(report=f"{self.report}\n{line.rstrip()}")


class MeshFailure:
    """What an owner is told when one rank of its mesh fails. Not an exception.

    `mesh_name` and `crashed_ranks` name what the owner spawned. The other fields describe the
    first cause, which may lie further down the tree: `cause` in one line, the `traceback` of an
    exception, the `pid` where it happened, and for a death its `signal` (or None) and the
    `stderr_tail`.
    """

    mesh = None

    def __init__(self, mesh_name: str, crashed_ranks: list[int], account: Account) -> None:
        self.mesh_name = mesh_name
        self.crashed_ranks = crashed_ranks
        self.cause = account.cause
        self.traceback = account.traceback
        self.pid = account.pid
        self.signal = account.signal or None
        self.stderr_tail = account.stderr_tail
        self._account = account

    def report(self) -> str:
        """The readable account: who failed first, where, why, and who passed it up."""
        return self._account.report

    def __repr__(self) -> str:
        return (
            f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.crashed_ranks}, "
            f"event={self.report()})"
        )


class UndeliverableMessage:
    """What `_handle_undeliverable_message` is given."""

    def __init__(self, sender: str, dest: str, error: str) -> None:
        self._sender = sender
        self._dest = dest
        self._error = error

    def sender(self) -> str:
        return self._sender

    def dest(self) -> str:
        return self._dest

    def error_msg(self) -> str:
        return self._error

    def __repr__(self) -> str:
        return f"a message to {self._dest} was undeliverable: {self._error}"
