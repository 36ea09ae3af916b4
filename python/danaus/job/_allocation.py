"""Hosts for the length of a `with` block."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from danaus.job import _checks
from danaus.job._addresses import await_answers
from danaus.job._guardian import Guardian
from danaus.job._key import Key
from danaus.job._source import Options, Source, Wish, unique_name
from danaus.job._waiting import JobError, Patience, log

_SOURCES = {
    "process": ("_process", "ProcessSource"),
    "slurm": ("_slurm_source", "SlurmSource"),
    "kubernetes": ("_kube_source", "KubernetesSource"),
    "skypilot": ("_skypilot", "SkyPilotSource"),
}


class Allocation:
    """Workers that answer. `key_file` has their key, for processes on this machine."""

    def __init__(self, source: Source, key_file: str, timeout: float | None) -> None:
        self.key_file = key_file
        self._source = source
        self._patience = Patience(timeout)
        self._addresses: list[str] = []
        self._replacing: set[int] = set()
        # The places, from the one whose host came first.
        self._by_age: list[int] = []
        self._changed = threading.Condition()

    @property
    def addresses(self) -> list[str]:
        with self._changed:
            return list(self._addresses)

    def _start(self) -> None:
        self._addresses = self._source.start(self._patience)
        self._by_age = list(range(len(self._addresses)))
        await_answers(self._addresses, self._patience)

    def replace(self, address: str) -> str:
        """Gives up that host, and waits for another, which may have the same address.

        Safe from any thread. Raises JobError, also when the block is left meanwhile; after other
        errors it may be called again.
        """
        with self._changed:
            self._patience.check()
            # A dead host's address may already have gone to the successor of another.
            places = (n for n in self._by_age if n not in self._replacing)
            place = next((n for n in places if self._addresses[n] == address), None)
            if place is None:
                raise ValueError(f"{address} is not in the allocation, or is being replaced")
            self._replacing.add(place)
        try:
            new = self._source.replace(place, self._patience)
            await_answers([new], self._patience)
            with self._changed:
                self._addresses[place] = new
                self._by_age.remove(place)
                self._by_age.append(place)
            return new
        finally:
            with self._changed:
                self._replacing.remove(place)
                self._changed.notify_all()

    def _end(self) -> None:
        # A replacement that is under way must not ask for a host after the release.
        with self._changed:
            self._patience.cancelled.set()
            self._changed.wait_for(lambda: not self._replacing)
        try:
            self._source.release()
        except JobError as error:
            log.warning("The hosts may be left over: %s", error)


@contextmanager
def allocate(
    on: str,
    hosts: int,
    *,
    name: str = "danaus",
    gpus: int | None = None,
    shared: str | os.PathLike[str] = ".",
    options: Mapping[str, str] | None = None,
) -> Iterator[Allocation]:
    """Gets hosts, each with `gpus` and a view of the folder `shared`, until the block ends.

    `on` is "process", "slurm", "kubernetes" or "skypilot". The hosts are given back even if this
    process is killed. Raises ValueError for a bad option, and JobError if hosts cannot be had.
    """
    if on not in _SOURCES:
        raise ValueError(f"hosts come from {', '.join(_SOURCES)}, not from {on!r}")
    _checks.count("the number of hosts", hosts)
    if gpus:
        _checks.count("the number of GPUs", gpus)
    if not os.path.isdir(shared):
        raise ValueError(f"there is no folder {os.fspath(shared)}")
    module, class_name = _SOURCES[on]
    given = Options(on, options or {})
    wish = Wish(unique_name(name), hosts, gpus or None, Path(shared).absolute(), Key.of_program())
    try:
        kind: type[Source] = getattr(import_module(f"{__package__}.{module}"), class_name)
        timeout = given.seconds("timeout", kind.timeout)
        source = kind(wish, given)
    except ModuleNotFoundError as error:
        raise JobError(str(error)) from None

    allocation = Allocation(source, wish.key.file(), timeout)
    guardian = Guardian(source) if source.needs_guardian else None
    try:
        allocation._start()
        yield allocation
    finally:
        try:
            allocation._end()
        except BaseException:
            if guardian:
                guardian.take_over()
            raise
        if guardian:
            guardian.dismiss()
