"""Healing: taking the state from the replicas that hold it.

With a replay, the joiner stays outside the quorum while it fetches a snapshot and applies the
commits made since. It asks for a place once it is level, so only the commit that admits it is left.
Otherwise, or if steps are much longer than a transfer, it takes its place first, and the
others wait for the transfer.

Every choice that leads to a load or a replay is made by all the replica's ranks together.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from danaus import _heal, _quorum
from danaus.errors import DanausError, PeerError, ProtocolError
from danaus.ft._records import HealReport, Replay, StateLostError
from danaus.ft._state import Parcel, StaleError, State
from danaus.ft._tensors import Landing, shard
from danaus.ft._wiring import Card, Siblings, holders

# How many commits ahead a snapshot is asked for, try after try: a failure mostly means that the
# donors were past that boundary when they heard of us.
_LEADS = tuple(2**power for power in range(9))
# Tries at a snapshot once the others are waiting.
_ATTEMPTS = 6
# Replays that may fail to narrow the gap, or attempts to commit, before we ask for a place anyway.
_PATIENCE = 8
# Donors asked for their local state in advance: one, and one in case it dies.
_LOCAL_DONORS = 2
# A cautious guess at a heal, for a joiner that has yet to try its links.
_GUESSED_SECONDS, _GUESSED_RATE = 0.25, 100e6
# How long a holder may be out of reach, and how often the roster is read meanwhile.
_PARTITION_SECONDS, _REACH_SECONDS, _REDIAL_SECONDS = 300.0, 0.5, 0.05


class _NoDonorError(Exception):
    """A parcel cannot be had."""


class _DonorLeftError(Exception):
    """A donor whose answer is awaited has been evicted."""


class Joiner:
    def __init__(
        self,
        link: _quorum.Member,
        siblings: Siblings,
        rank: int,
        state: State,
        replay: Replay | None,
        rate: float,
    ) -> None:
        self._link, self._siblings, self._rank = link, siblings, rank
        self._state, self._replay, self._rate = state, replay, rate
        self._sources: dict[tuple[int, int], _heal.Source] = {}
        # None until a snapshot is asked for, since donors keep results for a reader with a pin.
        self._pin: int | None = None
        # The number of commits in our state, or None while it is worthless.
        self._held: int | None = None
        self._earlier: dict[str, torch.Tensor] = {}
        self._failure = ""
        self._started = time.monotonic()
        self._donors: set[int] = set()
        self._bytes = self._replayed = 0
        self._transport = ""
        # The optimizer steps that the donor had taken, if this replica joins the round under way.
        self._reached: int | None = None

    def catch_up(self, may_use_boundary: bool) -> None:
        """Gets as near to the others as it can from outside the quorum."""
        self._await_holders()
        if self._replay is None or (may_use_boundary and self._is_quicker_at_boundary()):
            return
        # Within a round the state can be had at once; under ddp a boundary is a step away.
        for lead in (0, 0, *_LEADS) if self._replay.rounds else _LEADS:
            plan = self._link.latest()
            commits, at_rest = self._siblings.highest(plan.commits, self._at_rest(plan))
            if at_rest:
                return
            if taken := self._take_snapshot(commits + lead):
                self._follow(self._replay)
            self._await_holders()
            if taken:
                return

    def _await_holders(self) -> None:
        """In the quorum, a replica that a partition keeps from another would hold them all up."""
        deadline = time.monotonic() + _PARTITION_SECONDS
        while not self._siblings.all(not (cause := self._why_cut_off())):
            if not self._siblings.all(time.monotonic() < deadline):
                raise PeerError(f"this replica cannot heal: {cause or 'a rank is cut off'}")
            time.sleep(_REDIAL_SECONDS)

    def _why_cut_off(self) -> str:
        if self._link.latest().finished is not None:
            return ""
        for name, source in list(self._connect().items()):
            try:
                if not source.reach(_REACH_SECONDS):
                    return f"replica {name[0]} does not answer"
            except PeerError as error:
                self._sources.pop(name).close()
                return f"replica {name[0]} cannot be reached: {error}"
        return ""

    def _is_quicker_at_boundary(self) -> bool:
        """Catching up outside costs this replica a step. A boundary costs each holder a wait."""
        if self._replay and self._replay.rounds:
            return False
        plan = self._link.latest()
        size = sum(shard(t).nbytes for shared in (True, False) for t in self._state.tensors(shared))
        wait = _GUESSED_SECONDS + size / min(self._rate or _GUESSED_RATE, _GUESSED_RATE)
        return self._siblings.all(plan.step_seconds > wait * len(holders(plan, self._rank)))

    def is_in_time(self) -> bool:
        """For the round under way. To enter during its sync would have the others do that again."""
        if self._held is not None and self._replay and self._replay.reached:
            plan, reached = self._link.latest(), self._replay.reached()
            if self._siblings.all(reached < plan.step + plan.steps):
                self._reached = reached
        return self._reached is not None

    def steps_missed(self, plan: _quorum.Plan) -> int:
        """A guess that errs on the high side, so that the others need not wait for this replica."""
        if self._reached is None:
            return 0
        rounds = (time.monotonic() - self._started) / (plan.step_seconds or math.inf)
        passed = self._reached + math.ceil(rounds * plan.steps) - plan.step
        return self._siblings.highest(max(0, min(passed, plan.steps - 1)))[0]

    def finish(self, plan: _quorum.Plan) -> HealReport:
        """Brings the state up to `plan`, which gives this replica a place or ends the run."""
        placed = time.monotonic()
        replay = self._replay
        while replay and self._held is not None and self._held < plan.commits:
            self._replay_next(replay, self._held)
        for _ in range(_ATTEMPTS):
            level = self._held == plan.commits or self._take_snapshot(plan.commits)
            if level and self._refresh(plan.commits):
                break
        else:
            if not holders(self._link.latest(), self._rank):
                raise StateLostError("the run is over, and its replicas have left")
            raise PeerError(f"this replica cannot heal: {self._failure or 'another rank failed'}")
        if replay and replay.healed:
            replay.healed()
        now = time.monotonic()
        return HealReport(
            donors=tuple(sorted(self._donors)),
            step=plan.step,
            bytes=self._bytes,
            seconds=now - self._started,
            transport=self._transport,
            replayed=self._replayed,
            waited=0.0 if plan.finished else now - placed,
        )

    def disconnect(self) -> None:
        for source in self._sources.values():
            source.close()
        self._sources.clear()
        self._pin = None

    @staticmethod
    def _at_rest(plan: _quorum.Plan) -> bool:
        return plan.paused or plan.finished is not None or plan.failures >= _PATIENCE

    def _follow(self, replay: Replay) -> None:
        narrowest, stalls = None, 0
        while self._held is not None and stalls < _PATIENCE:
            gap = self._siblings.highest(self._link.latest().commits)[0] - self._held
            if gap <= 0:
                return
            stalls = 0 if narrowest is None or gap < narrowest else stalls + 1
            narrowest = min(gap, narrowest or gap)
            self._replay_next(replay, self._held)

    def _agree(self, fetch: Callable[[], object]) -> bool:
        """Runs `fetch`, and tells whether it worked on every rank. If not, the heal starts over."""
        try:
            fetch()
            fetched = True
        except _NoDonorError as error:
            fetched, self._failure = False, str(error)
        if self._siblings.all(fetched):
            return True
        self._held = None
        self.disconnect()
        return False

    def _take_snapshot(self, commits: int) -> bool:
        trees: dict[str, object] = {}
        self._held, self._replayed = None, 0
        self._donors.clear()
        self._earlier.clear()
        self._move_pin(Parcel.LOCAL.key(commits))
        if not self._agree(lambda: trees.update(self._fetch_snapshot(commits))):
            return False
        self._move_pin(Parcel.RESULT.key(commits + 1))
        self._state.load(trees)
        self._held = commits
        return True

    def _fetch_snapshot(self, commits: int) -> dict[str, object]:
        outside = self._link.latest().index is None
        for place, source in enumerate(self._connect().values()):
            with suppress(PeerError):
                source.request(Parcel.SHARED.key(commits))
                if outside and place < _LOCAL_DONORS:
                    source.request(Parcel.LOCAL.key(commits))
        local = self._fetch_from_one(Parcel.LOCAL, commits, self._state.in_place(shared=False))
        outline = self._state.read_outline(local)
        local.settle()
        shared = Landing(self._state.in_place(shared=True))
        self._fetch(Parcel.SHARED, commits, shared)
        shared.settle()
        parts = {Parcel.LOCAL: local.rest, Parcel.SHARED: shared.rest}
        return self._state.unpack(outline, parts, self._earlier)

    def _replay_next(self, replay: Replay, held: int) -> None:
        landing = Landing(replay.result(held))
        if self._agree(lambda: self._fetch(Parcel.RESULT, held + 1, landing)):
            self._move_pin(Parcel.LOCAL.key(held + 1))
            landing.settle()
            replay.apply(held)
            self._held = held + 1
            self._replayed += 1

    def _refresh(self, commits: int) -> bool:
        """Takes the small values of local state, such as the schedule's, as the round began."""
        if not (self._replay and self._replay.rounds and self._state.has_local_trees):
            return True
        trees: dict[str, object] = {}

        def fetch(parcel: Parcel, in_place: Sequence[torch.Tensor]) -> None:
            landing = self._fetch_from_one(parcel, commits, in_place)
            outline = self._state.read_outline(landing)
            landing.settle()
            trees.update(self._state.unpack(outline, {Parcel.LOCAL: landing.rest}, self._earlier))

        def fetch_recent() -> None:
            try:
                fetch(Parcel.RECENT, [])
            except StaleError:
                fetch(Parcel.LOCAL, self._state.in_place(shared=False))

        if fetched := self._agree(fetch_recent):
            self._state.reload_local(trees)
        return fetched

    def _move_pin(self, key: int) -> None:
        self._pin = key
        for source in self._sources.values():
            self._send_pin(source)

    def _send_pin(self, source: _heal.Source) -> None:
        """A source that is cut off is kept, and says so at its next use."""
        if self._pin is not None:
            with suppress(PeerError):
                source.pin(self._pin)

    def _connect(self) -> dict[tuple[int, int], _heal.Source]:
        """Makes the sources those of the present holders, in their order. It waits for none. One
        that refuses at once is dead, and is left out."""
        before, self._sources = self._sources, {}
        for peer in holders(self._link.latest(), self._rank):
            name = peer.replica, peer.incarnation
            with suppress(DanausError):
                if name not in before:
                    before[name] = _heal.Source(Card.decode(peer.data).outlet)
                    self._send_pin(before[name])
                self._sources[name] = before.pop(name)
        for source in before.values():
            source.close()
        return self._sources

    def _fetch_from_one(
        self, parcel: Parcel, commits: int, in_place: Sequence[torch.Tensor]
    ) -> Landing:
        failure = _NoDonorError("no replica holds the state")
        for name in list(self._connect()):
            landing = Landing(in_place)
            try:
                self._fetch(parcel, commits, landing, only=name)
            except _NoDonorError as error:
                failure = error
            else:
                return landing
        raise failure

    def _fetch(
        self, parcel: Parcel, commits: int, landing: Landing, only: tuple[int, int] | None = None
    ) -> None:
        # Results come at full speed, or a joiner under a rate limit could never get level.
        rate = self._rate if parcel in (Parcel.LOCAL, Parcel.SHARED) else 0.0
        sources: dict[tuple[int, int], _heal.Source] = {}

        def check(started: bool) -> None:
            plan = self._link.latest()
            if started:
                return
            if self._at_rest(plan) and plan.commits < commits:
                raise _NoDonorError("the run has come to rest before that step")
            if sources.keys() - {(p.replica, p.incarnation) for p in holders(plan, self._rank)}:
                raise _DonorLeftError

        while True:
            sources = {n: source for n, source in self._connect().items() if only in (None, n)}
            try:
                served = _heal.fetch(
                    list(sources.values()), parcel.key(commits), landing.allocate, check, rate
                )
            except _DonorLeftError:
                continue
            except (KeyError, PeerError, ProtocolError) as error:
                raise _NoDonorError(error.args[0]) from None
            break
        for ((replica, _), source), size in zip(sources.items(), served, strict=True):
            if size:
                self._bytes += size
                self._donors.add(replica)
                self._transport = source.transport
