"""Serving a replica's state to joiners, without ever waiting for one.

The state is read only where it is whole: by the training thread at a boundary, or by the watcher
while the training thread is parked in a wait. Shared tensors stay as they are until the commit, so
they are copied beside the next forward pass.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from danaus import _heal
from danaus.ft import _staging
from danaus.ft._state import Parcel, State
from danaus.ft._tensors import buffers_of, bytes_of, shard

_log = logging.getLogger("danaus.ft")


def _defer_to_training() -> None:
    """Keeps the calling thread's share of the processor, but it no longer preempts as it wakes."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Donor:
    def __init__(self, state: State, log_bytes: int) -> None:
        self._state, self._log_bytes = state, log_bytes
        self._outlet = _heal.Outlet()
        self._lock = threading.Lock()
        # The number of commits in the state, or None while it is changing.
        self._commits: int | None = None
        self._published: set[Parcel] = set()
        self._parked = 0
        self._copier = ThreadPoolExecutor(1, "danaus-copier", _defer_to_training)
        self._copies: list[Future[None]] = []
        self._staging: torch.Tensor | None = None
        self._logged: deque[tuple[int, int]] = deque()
        self.seconds = 0.0
        self._watcher = threading.Thread(target=self._watch, name="danaus-donor", daemon=True)
        self._watcher.start()

    @property
    def address(self) -> str:
        return self._outlet.address

    @property
    def followed(self) -> bool:
        return self._outlet.lowest_pin is not None

    def offer(self, commits: int, unasked: Collection[Parcel] = ()) -> None:
        """Says that the state is whole, and publishes what joiners wait for or soon will."""
        with self._timed(), self._lock:
            if self._commits is None:
                self._commits = commits
                result = Parcel.RESULT.key(commits)
                on_its_way = self._logged and self._logged[-1][0] == result
                self._outlet.advance(result if on_its_way else Parcel.LOCAL.key(commits))
            self._serve(unasked)

    @contextmanager
    def parked(self) -> Iterator[None]:
        self.park()
        try:
            yield
        finally:
            with self._timed(), self._lock:
                self._parked -= 1

    def park(self) -> None:
        """Promises that the training thread leaves the state alone from now on."""
        with self._timed(), self._lock:
            self._parked += 1
            self._serve()

    def retract(self) -> None:
        """Call it before the shared state changes."""
        with self._timed(), self._lock:
            self._commits = None
            self._published.clear()
            while self._copies:
                self._copies.pop().result()
            if not self.followed:
                _staging.release()

    def record(
        self, commits: int, find: Callable[[], Sequence[torch.Tensor]], awaited: bool
    ) -> None:
        """Keeps the result of the commit that leads to `commits`, if a joiner will replay it.

        One that is `awaited` is published at once, since the next step waits for that joiner.
        """
        key, pin = Parcel.RESULT.key(commits), self._outlet.lowest_pin
        while self._logged and (pin is None or self._logged[0][0] < pin):
            self._logged.popleft()
        if pin is None or pin > key:
            self._staging = None
            return
        result = find()
        self._logged.append((key, sum(shard(tensor).nbytes for tensor in result)))
        # One result is always allowed: without it no large model could heal outside the quorum.
        while len(self._logged) > 1 and sum(size for _, size in self._logged) > self._log_bytes:
            self._outlet.drop_readers(self._logged.popleft()[0])
        with self._timed(), self._sparing_the_loop(key):
            if awaited:
                self._outlet.publish(key, buffers_of(result))
            else:
                self._publish_later(key, self._stage(result))

    def close(self) -> None:
        self.retract()
        self._copier.shutdown()
        self._outlet.close()
        self._watcher.join()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        if self.followed:
            self.seconds += time.monotonic() - started

    def _watch(self) -> None:
        while self._outlet.await_request():
            with self._lock:
                if self._parked:
                    self._serve()

    def _serve(self, unasked: Collection[Parcel] = ()) -> None:
        if self._commits is None or not (unasked or self.followed):
            return
        for parcel in (Parcel.SHARED, Parcel.RECENT, Parcel.LOCAL):
            key = parcel.key(self._commits)
            if parcel not in self._published and (parcel in unasked or self._outlet.wanted(key)):
                with self._sparing_the_loop(key):
                    self._capture(parcel, key)
                    self._published.add(parcel)

    def _capture(self, parcel: Parcel, key: int) -> None:
        if parcel is Parcel.SHARED:
            self._publish_later(key, self._state.tensors(shared=True))
        else:
            self._outlet.publish(key, self._state.local_parts(recent=parcel is Parcel.RECENT))

    def _stage(self, result: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The loop may overwrite a result at once, and memory that has been used before takes a
        copy several times as fast as a new parcel does."""
        shards = [shard(tensor) for tensor in result]
        if all(map(_staging.is_movable, shards)):
            return _staging.download(shards)
        sizes = [local.nbytes for local in shards]
        if self._staging is None or len(self._staging) < sum(sizes):
            self._staging = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        staged: Sequence[torch.Tensor] = self._staging[: sum(sizes)].split(sizes)
        for copy, tensor in zip(staged, result, strict=True):
            copy.numpy()[:] = bytes_of(tensor)
        return staged

    def _publish_later(self, key: int, tensors: Sequence[torch.Tensor]) -> None:
        def publish() -> None:
            with self._sparing_the_loop(key):
                self._outlet.publish(key, buffers_of(tensors))

        self._copies.append(self._copier.submit(publish))

    @contextmanager
    def _sparing_the_loop(self, key: int) -> Iterator[None]:
        """All donors would fail alike, and the state would be lost with them: fail the joiner."""
        try:
            yield
        except Exception:
            _log.exception("this replica cannot give its state to a joiner")
            self._published.discard(Parcel(key % len(Parcel)))
            self._outlet.drop_readers(key)
