"""Misuse, which the controller finds at once, and failures, which happen later on a proc."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, Literal

from danaus.actor._errors import one_line, whereabouts
from danaus.actor._pickling import dumps_whole

Tag = Literal["LOCAL_TENSOR", "WRONG_MESH", "WRONG_STREAM", "DROPPED", "BORROWED", "REQUIRES_GRAD"]
# The controller's stack, a formatted frame each. Equal frames are one object, so a batch of
# instructions carries each only once.
Site = tuple[str, ...]

_PACKAGE = os.path.dirname(__file__)
_DEPTH = range(48)
_MAX_SITES = 1 << 13
# An entry keeps its code objects, so that the ids in its key are not reused.
_sites: dict[tuple[int, ...], tuple[Site, list[CodeType]]] = {}


class _Latest(threading.local):
    misuse: str | None = None


latest = _Latest()


def misuse(tag: Tag, text: str) -> TypeError:
    latest.misuse = f"{tag}: {text}"
    return TypeError(latest.misuse)


def call_site() -> Site:
    """This runs for every operation, so a stack is formatted only when it is first seen."""
    frame: FrameType | None = sys._getframe(2)
    positions: list[int] = []
    for _ in _DEPTH:
        if frame is None:
            break
        positions += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    key = tuple(positions)
    known = _sites.get(key)
    if known is None:
        if len(_sites) >= _MAX_SITES:
            _sites.clear()
        known = _sites[key] = _format_stack(sys._getframe(2))
    return known[0]


def _format_stack(innermost: FrameType) -> tuple[Site, list[CodeType]]:
    frames = list(traceback.walk_stack(innermost))[: len(_DEPTH)]
    shown = [each for each in frames if not each[0].f_code.co_filename.startswith(_PACKAGE)]
    lines = traceback.StackSummary.extract(reversed(shown)).format()
    return tuple(map(sys.intern, lines)), [frame.f_code for frame, _ in frames]


class RemoteException(Exception):
    """Something that a fetched result depends on raised `exception`, in the proc of `rank`.

    `controller_traceback` shows where the operation was issued, and `worker_traceback` how it
    failed.
    """

    def __init__(
        self, rank: int, place: str, issued: str, raised: str, summary: str, pickled: bytes
    ) -> None:
        super().__init__(rank, place, issued, raised, summary, pickled)
        self.rank = rank
        self.controller_traceback = issued
        self.worker_traceback = raised

    @classmethod
    def _of(cls, error: BaseException, rank: int, site: Site) -> RemoteException:
        """Keeps only text and bytes, since the error's frames hold tensors."""
        frames = error.__traceback__
        while frames and frames.tb_next and _is_ours(frames.tb_frame):
            frames = frames.tb_next
        raised = "".join(traceback.format_exception(type(error), error, frames))
        pickled = b""
        with suppress(Exception):
            pickled = dumps_whole(error)
        return cls(rank, whereabouts(), "".join(site), raised, one_line(error), pickled)

    @property
    def exception(self) -> BaseException:
        """The original, or a RuntimeError with its text if it could not travel."""
        *_, summary, pickled = self.args
        try:
            original: BaseException = pickle.loads(pickled)
        except Exception:
            return RuntimeError(summary)
        return original

    def __str__(self) -> str:
        rank, place, issued, raised, summary, _ = self.args
        return (
            f"an operation failed in proc {rank} {place}: {summary}\n\n"
            f"The controller issued it here (most recent call last):\n{issued}\n"
            f"In the proc:\n{raised.rstrip()}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteException, self.args


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)
