"""Printable identifiers."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

_UID = re.compile(r"(?P<label>[^<>\s]*)(?:<(?P<number>[0-9a-f]{16})>)?")


@dataclass(frozen=True, repr=False)
class Uid:
    """A singleton, known by its label, or an instance, known by a random number."""

    label: str | None
    _number: int | None

    @staticmethod
    def anonymous() -> Uid:
        return Uid.instance()

    @staticmethod
    def instance(label: str | None = None) -> Uid:
        return Uid.from_string(f"{label or ''}<{os.urandom(8).hex()}>")

    @staticmethod
    def from_string(text: str) -> Uid:
        match = _UID.fullmatch(text)
        if not text or not match:
            raise ValueError(f"{text!r} is not an id: expected LABEL, <NUMBER> or LABEL<NUMBER>")
        return Uid(match["label"] or None, int(match["number"], 16) if match["number"] else None)

    @property
    def is_instance(self) -> bool:
        return self._number is not None

    @property
    def is_singleton(self) -> bool:
        return self._number is None

    def __repr__(self) -> str:
        return (self.label or "") + ("" if self._number is None else f"<{self._number:016x}>")


@dataclass(frozen=True, repr=False)
class ProcId:
    uid: Uid

    @staticmethod
    def from_string(text: str) -> ProcId:
        return ProcId(Uid.from_string(text))

    @property
    def label(self) -> str | None:
        return self.uid.label

    def __repr__(self) -> str:
        return repr(self.uid)


@dataclass(frozen=True, repr=False)
class ActorId:
    actor_name: str
    _node: int
    _port: int

    @property
    def proc_id(self) -> ProcId:
        return ProcId(Uid("proc", self._node))

    def __repr__(self) -> str:
        return f"{self.proc_id}.{self.actor_name}<{self._port:016x}>"
