"""One rank's membership of a run: quorums, collectives among the replicas, and healing."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Self

import torch

from danaus import _collective, _link, _notices, _quorum
from danaus.errors import AbortedError, ClosedError, FencedError, PeerError
from danaus.ft import _rendezvous
from danaus.ft._donor import Donor
from danaus.ft._joiner import Joiner
from danaus.ft._pace import Pace
from danaus.ft._records import (
    Commit,
    Decision,
    EvictedError,
    HealReport,
    Outcome,
    PoisonedError,
    PreemptedError,
    Replay,
    StateLostError,
    Step,
    as_eviction,
)
from danaus.ft._state import Parcel, State
from danaus.ft._wiring import Card, Siblings, holders

__all__ = [
    "Commit",
    "Decision",
    "EvictedError",
    "HealReport",
    "Member",
    "Outcome",
    "PoisonedError",
    "PreemptedError",
    "Replay",
    "StateLostError",
    "Step",
]

_log = logging.getLogger("danaus.ft")
_heals = logging.getLogger("danaus.ft.heals")

_TOO_FEW_PAUSE = 0.02


class Member:
    """One rank of one replica. All ranks of a replica make the same calls.

        while (step := member.begin()) is not None:
            ...                                   # compute step.batches
            work = member.group.allreduce(...)
            decision = member.vote(broken=not member.wait(work))
            if decision.commit:
                ...                               # apply the result

    `DataParallel`, `DiLoCo`, `LocalSGD` and `Manager` are such loops. One thread drives a member;
    only `confirm` and `wait` are for others too.

    Args:
        lighthouse: Its address; by default that in TORCHFT_LIGHTHOUSE.
        replica: This replica's slot. With None, the Lighthouse picks one.
        name: Shown for this replica.
        incarnation: Above that of any earlier start of this slot. The ranks of a replica share it,
            so it must be given when there are several.
        min_replicas: With fewer contributors, this member votes against every step.
        init_sync: At step 0, all replicas take the state of one.
        timeout: Seconds for one collective.
        quorum_timeout: Seconds to wait for a place in a quorum, or for a decision.
        connect_timeout: Seconds to go without a Lighthouse.
        rejoin: After an eviction, heal and go on instead of raising EvictedError. It holds only for
            a replica of one rank, since several could be left in different collectives.
        digest_every: Replicas compare their shared state at each so many commits; never with 0.
        heal_rate: A limit on fetching a snapshot, in bytes a second.
        log_bytes: How many bytes of results a donor keeps for joiners to replay.
        boundary_heals: Lets the others wait for a heal that is much shorter than a step, so that
            the joiner contributes a step sooner.
        on_heal: Called on the training thread after each heal.
    """

    def __init__(
        self,
        lighthouse: str | None = None,
        *,
        replica: int | None = None,
        name: str = "",
        incarnation: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        min_replicas: int = 1,
        init_sync: bool = False,
        timeout: float | None = None,
        quorum_timeout: float | None = None,
        connect_timeout: float | None = 60.0,
        rejoin: bool = False,
        digest_every: int = 10,
        heal_rate: float | None = None,
        log_bytes: int = 1 << 30,
        boundary_heals: bool = True,
        on_heal: Callable[[HealReport], object] | None = None,
    ) -> None:
        if not (address := lighthouse or os.environ.get("TORCHFT_LIGHTHOUSE")):
            raise ValueError("give the Lighthouse's address, or set TORCHFT_LIGHTHOUSE")
        if incarnation is None and ranks > 1:
            raise ValueError("the ranks of a replica must be given the same incarnation")
        if heal_rate is not None and not heal_rate > 0:
            raise ValueError(f"heal_rate must be above 0, not {heal_rate}")
        if digest_every < 0 or log_bytes < 0:
            raise ValueError("digest_every and log_bytes cannot be negative")
        self._address, self._slot, self._name = address, replica, name
        self._incarnation, self._rank, self._ranks = incarnation, rank, ranks
        self._timeout, self._quorum_timeout = timeout, quorum_timeout
        self._connect_timeout, self._min_replicas = connect_timeout, min_replicas
        self._init_sync, self._rejoin = init_sync, rejoin and ranks == 1
        self._digest_every, self._log_bytes = digest_every, log_bytes
        self._heal_rate, self._on_heal = heal_rate or 0.0, on_heal
        self._boundary_heals = boundary_heals
        self._state = State()
        self._pace = Pace()
        self._replay: Replay | None = None
        self._microbatches, self._steps_per_commit, self._exact = 0, 1, False
        self._plan: _quorum.Plan | None = None
        # The step in force: None between a commit and the next `begin`.
        self._step: Step | None = None
        # Deals of earlier incarnations, so that Step.deal never repeats.
        self._deals = 0
        # The number of the commit that it joined late, and the steps of it that had passed.
        self._joined = self._missed = 0
        self._closed = False
        self._connect()

    @classmethod
    def from_environment(cls, **options: Any) -> Self:
        """A member in the seat that `danaus launch` or `torchrun` has given this process."""
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        store = _rendezvous.store_address(None, None)
        seat = _rendezvous.identify(store, rank, ranks, timedelta(minutes=1))
        return cls(
            replica=seat.slot, incarnation=seat.incarnation, rank=rank, ranks=ranks, **options
        )

    @property
    def group(self) -> _collective.Group:
        """The collectives among this rank's peers, in the epoch of the latest Step."""
        return self._group

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def ranks(self) -> int:
        return self._ranks

    @property
    def replica(self) -> int | None:
        """This replica's slot; None until it has joined, if the Lighthouse picks it."""
        return self._plan.me.replica if self._plan else self._slot

    @property
    def step(self) -> int:
        """Commits so far."""
        return self._plan.commits if self._plan else 0

    @property
    def optimizer_steps(self) -> int:
        return self._plan.step if self._plan else 0

    @property
    def ledger(self) -> bytes:
        """The counters and the microbatches still owed at the last commit, for a checkpoint."""
        return self._plan.position if self._plan else b""

    @property
    def seconds_donating(self) -> float:
        """How long the training thread has spent on copying state for joiners."""
        return self._donor.seconds

    def register_tensors(self, tensors: Mapping[str, torch.Tensor], shared: bool = False) -> None:
        """Adds tensors that a heal overwrites in place; of a DTensor, this rank's shard.

        Shared state is equal on all replicas and changes only when a commit is applied. It comes
        from all donors at once, and digests cover it. Local state comes whole from one donor.
        A name that is given again stands for the new tensor.
        """
        self._state.add_tensors(tensors, shared)

    def register(
        self, key: str, load: Callable[[Any], object], save: Callable[[], Any], shared: bool = False
    ) -> None:
        """Adds state that `save` gives as any picklable tree with tensors in it.

        Loaders run in the order of registration, on the training thread. `save` may run on another
        thread, but only while the training thread waits in this member.
        """
        self._state.add(key, load, save, shared)

    def set_terms(
        self,
        *,
        microbatches: int = 0,
        steps_per_commit: int = 1,
        exact: bool = False,
        replay: Replay | None = None,
    ) -> None:
        """Says how the loop works. Call it alike on all replicas, and before joining.

        Each replica is dealt `microbatches` for each step of a commit; with `exact`, all share that
        many, and compare digests at every commit.
        """
        if microbatches < exact or steps_per_commit < 1:
            raise ValueError(
                f"cannot deal {microbatches} microbatches for {steps_per_commit} steps"
            )
        if self._plan is None:
            self._microbatches, self._steps_per_commit = microbatches, steps_per_commit
        elif microbatches or self._microbatches:
            raise RuntimeError("this member has joined, so how data is dealt cannot change")
        self._exact, self._replay = exact, replay

    def use_ledger(self) -> None:
        """Has a microbatch dealt for each step, unless the terms deal some already."""
        if not self._microbatches:
            self.set_terms(
                microbatches=1, steps_per_commit=self._steps_per_commit, replay=self._replay
            )

    def join(self, initialize: Callable[[], bytes | None] | None = None, *, step: int = 0) -> None:
        """Waits for a place in the quorum, and returns holding the run's state.

        If no replica holds one, it calls `initialize` and offers this replica's own. If that loads
        a checkpoint it returns the ledger saved there; otherwise the state is that of `step`
        commits. `begin` joins if this was not called.
        """
        if self._plan is not None:
            raise RuntimeError("this member has already joined")
        if not self._state:
            raise ValueError("no state is registered, so a restarted replica could not be healed")
        with self._leaving_on_error(), self.busy():
            ledger = None
            if self._meet().founding:
                ledger = initialize() if initialize else None
                # State that cannot be sent should fail now, not at the first fault.
                self._state.outline()
            self._take_place(step, ledger)

    def begin(self) -> Step | None:
        """The coming step, or None once the run is over; the same until a vote or a `refresh`.

        Call it where the state is whole: it heals here, and takes snapshots for joiners. After
        None, this member serves its final state until it is closed.
        """
        if self._step is None:
            return self.refresh()
        self._donor.offer(self._step.number)
        self._link.progress()
        return self._step

    def refresh(self) -> Step | None:
        """As `begin`, but takes up any change of the quorum, which aborts pending collectives."""
        if self._step is None and _notices.leave.is_set():
            self._leave_host()
        while True:
            try:
                if self._plan is None:
                    self.join()
                elif self._evicted:
                    self._join_again()
                return self._adopt(self._next_plan())
            except FencedError as error:
                self._give_way(error)

    def goes_on(self) -> bool:
        """Whether every rank of this replica has a step. One may hear of the run's end before
        another, so all ask after each `begin`, before they enter a collective of their own."""
        if self._siblings.all(self._step is not None):
            return True
        while self._step is not None:
            self.vote(reject=True)
            self.refresh()
        return False

    def on_all_ranks(self, fact: bool) -> bool:
        """Whether every rank of this replica says so. All must ask."""
        return self._siblings.all(fact)

    def wait(self, work: _collective.Work) -> bool:
        """Waits for a collective, and tells whether it worked. Waiting here is no hang."""
        self._link.progress("waiting")
        try:
            with self._donor.parked(), self._pace.waiting():
                work.wait()
        except (AbortedError, PeerError, TimeoutError) as error:
            _log.debug("a collective failed: %s", error)
            return False
        finally:
            self._link.progress()
        return True

    def vote(
        self,
        *,
        broken: bool = False,
        reject: bool = False,
        nonfinite: bool = False,
        batch: int | None = None,
        tokens: int = 0,
        loss: float | None = None,
        used: int | None = None,
        shrink_only: bool = False,
    ) -> Decision:
        """Votes on the step in force, and waits for the outcome that all replicas get (Q1).

        A vote is for the step unless a collective was `broken`, the loop `reject`s it, or this
        rank's own gradient is `nonfinite`, because of microbatch `batch` if that is known. `tokens`
        are the whole replica's. Only the first `used` of the step's batches commit; the rest stay.
        `shrink_only` lets no joiner in this time.
        """
        step, plan = self._step, self._plan
        if step is None or plan is None:
            raise RuntimeError("there is no step to vote on: call begin first")
        if len(step.contributors) < self._min_replicas:
            reject = True
            # Joiners are let in at a rejection, so rejections must go on, but not in a tight loop.
            time.sleep(_TOO_FEW_PAUSE)
        ok = not (broken or reject or nonfinite)
        # Steps that are left over are made up for in the next commit, but missed ones are not.
        owed = len(step.batches) + self._microbatches * self._steps_per_commit
        try:
            with self._leaving_on_error():
                self._link.vote(
                    plan,
                    ok,
                    tokens=tokens // self._ranks + (self._rank < tokens % self._ranks),
                    loss=loss,
                    nonfinite=nonfinite,
                    microbatch=batch,
                    digest=self._state.digest() if ok and self._compares(step) else None,
                    used=used,
                    want=None if used is None or step.missed else owed - used,
                    shrink_only=shrink_only,
                    cut_off=0 if ok else sum(1 << index for index in self._group.cut_off),
                )
                with self._pace.waiting():
                    after = self._next_plan()
        except FencedError as error:
            self._give_way(error)
            return Decision(Outcome.REJECT, None)
        if after.commits > plan.commits:
            return Decision(Outcome.COMMIT, None, self._commit(plan, after, tokens, loss))
        rejected = reject or nonfinite or after.failures > plan.failures
        self._plan, self._step = after, None
        return Decision(
            Outcome.REJECT if rejected else Outcome.REDO,
            None if after.finished else self._adopt(after),
        )

    def progress(self) -> None:
        """Shows that the training thread lives. It costs no system call."""
        self._link.progress()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Excuses a lack of progress, as in a long save or evaluation."""
        self._link.progress("busy")
        try:
            yield
        finally:
            self._link.progress()

    def confirm(self) -> bool:
        """Asks the Lighthouse whether this incarnation is still a member. Ask before publishing
        anything, such as a checkpoint (Q3)."""
        try:
            self._link.confirm()
        except (FencedError, ClosedError):
            return False
        return True

    def clear_nonfinite(self) -> None:
        """Zeroes what is not finite in the local state, such as an inner optimizer's moments."""
        for tensor in self._state.tensors(shared=False):
            if tensor.is_floating_point():
                tensor.detach().nan_to_num_(0.0, 0.0, 0.0)

    def close(self, failed: bool = False) -> None:
        """Takes the whole replica out of the run."""
        self._closed = True
        self._disconnect(failed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failed=kind is not None)

    def _connect(self) -> None:
        incarnation = self._incarnation
        if incarnation is None:
            # The clock makes a slot's incarnations rise with no one to count them.
            incarnation = secrets.randbits(62) + 1 if self._slot is None else time.time_ns()
        _link.join(self._address)
        with ExitStack() as opened:
            group = opened.enter_context(closing(_collective.Group(self._timeout)))
            donor = opened.enter_context(closing(Donor(self._state, self._log_bytes)))
            siblings = opened.enter_context(closing(Siblings(self._ranks)))
            self._link = _quorum.Member(
                self._address,
                replica=self._slot,
                incarnation=incarnation,
                rank=self._rank,
                ranks=self._ranks,
                name=self._name,
                data=Card(group.address, donor.address, siblings.address).encode(),
                abort_hook=group.abort_hook(),
                connect_timeout=self._connect_timeout,
            )
            self._opened = opened.pop_all()
        self._group, self._donor, self._siblings = group, donor, siblings
        self._evicted = False

    def _leave_host(self) -> None:
        # After the last commit there is only the final state to serve, and to save.
        if not (plan := self._plan) or plan.finished:
            return
        if any(peer.holder and peer.replica != plan.me.replica for peer in plan.members):
            self.close()
            raise PreemptedError("this replica has left the run: its host is being taken away")

    def _disconnect(self, failed: bool) -> None:
        self._step = None
        self._link.close(failed)
        self._opened.close()

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """A half-healed state, or a vote whose outcome goes unheard, must never count as held."""
        try:
            yield
        except BaseException as error:
            self._evicted = True
            self._disconnect(failed=True)
            if isinstance(error, FencedError):
                raise as_eviction(error) from None
            raise

    def _give_way(self, error: FencedError) -> None:
        """Prepares to rejoin, or raises."""
        eviction = as_eviction(error)
        if isinstance(eviction, PoisonedError):
            raise eviction
        self._evicted = True
        self._disconnect(failed=True)
        if not self._rejoin or self._plan is None or isinstance(eviction, StateLostError):
            raise eviction from None
        _log.warning("%s; it will heal and rejoin", eviction)

    def _join_again(self) -> None:
        if self._closed:
            raise ClosedError("this member is closed")
        if not self._rejoin:
            raise EvictedError("this replica has left the run")
        assert self._plan is not None
        self._deals += self._plan.deal + 1
        if self._incarnation is not None:
            self._incarnation += 1
        self._connect()
        with self._leaving_on_error(), self.busy():
            if self._meet().founding:
                raise StateLostError("no replica holds the state that this one was to heal from")
            self._take_place(0, None)

    def _meet(self) -> _quorum.Plan:
        self._plan = self._link.latest(self._quorum_timeout)
        self._siblings.meet(self._link)
        return self._plan

    def _take_place(self, step: int, ledger: bytes | None) -> None:
        link = self._link
        joiner = Joiner(
            link, self._siblings, self._rank, self._state, self._replay, self._heal_rate
        )
        try:
            if self._siblings.all(bool(holders(link.latest(), self._rank))):
                joiner.catch_up(self._boundary_heals)
            link.enter(
                position=ledger,
                commits=0 if ledger else step,
                microbatches=self._microbatches,
                steps_per_commit=self._steps_per_commit,
                exact=self._exact,
                init_sync=self._init_sync,
                at_once=joiner.is_in_time(),
            )
            plan = self._plan = link.next_plan(self._quorum_timeout)
            # A run that was stopped before its first quorum has no state but our own.
            if plan.me.holder or (plan.founding and not plan.quorum_id):
                self._offer(plan)
                return
            link.progress("busy")
            report = joiner.finish(plan)
            self._joined, self._missed = plan.commits, joiner.steps_missed(plan)
        finally:
            joiner.disconnect()
        if plan.index is not None:
            link.healed()
        if self._rank == 0:
            _heals.info("healed from replicas %s", report.donors, extra={"heal": report})
        if self._on_heal:
            self._on_heal(report)

    def _next_plan(self) -> _quorum.Plan:
        if self._step is None:
            return self._link.next_plan(self._quorum_timeout)
        with self._donor.parked():
            return self._link.next_plan(self._quorum_timeout)

    def _adopt(self, plan: _quorum.Plan) -> Step | None:
        self._link.progress()
        if self._step and self._plan and plan.serial == self._plan.serial:
            return self._step
        self._plan, self._step = plan, None
        self._offer(plan)
        if plan.finished:
            self._donor.park()
            if plan.finished == "poisoned":
                raise PoisonedError(
                    f"step {plan.step + 1} cannot commit: microbatch {plan.poisoned} gives a"
                    " non-finite gradient wherever it is tried"
                )
            return None
        assert plan.index is not None
        if plan.epoch != self._group.epoch:
            self._group.configure(plan.epoch, [Card.decode(p.data).group for p in plan.members])
        self._step = Step(
            number=plan.commits,
            optimizer_steps=plan.step,
            length=plan.steps,
            quorum_id=plan.quorum_id,
            epoch=plan.epoch,
            replicas=tuple(peer.replica for peer in plan.members),
            index=plan.index,
            contributors=tuple(i for i, peer in enumerate(plan.members) if peer.contributing),
            batches=plan.batches,
            deal=self._deals + plan.deal,
            first_batch=plan.first_batch,
            last=plan.last,
            missed=self._missed if plan.commits == self._joined else 0,
        )
        return self._step

    def _offer(self, plan: _quorum.Plan) -> None:
        unasked = []
        # By the time that a joiner asks, the schedule would be some way into the round.
        if self._replay and self._replay.rounds and self._state.has_local_trees:
            unasked.append(Parcel.RECENT)
        # Everyone waits for a member that heals at the boundary, so do not wait for it to ask.
        behind = any(not p.holder and p.replica != plan.me.replica for p in plan.members)
        if behind and not (self._replay and self._donor.followed):
            unasked.append(Parcel.SHARED)
            if any(peer.replica == plan.me.replica for peer in holders(plan, self._rank)[:1]):
                unasked.append(Parcel.LOCAL)
        self._donor.offer(plan.commits, unasked)

    def _compares(self, step: Step) -> bool:
        if not (self._digest_every and step.number) or len(step.replicas) == 1:
            return False
        return self._exact or step.last or step.number % self._digest_every == 0

    def _commit(
        self, voted: _quorum.Plan, after: _quorum.Plan, tokens: int, loss: float | None
    ) -> Commit:
        self._plan, self._step = after, None
        self._donor.retract()
        self._pace.committed()
        # The last result may have another form, and a joiner can as well fetch the final state.
        if self._replay and not voted.last:
            admits = not all(peer.holder for peer in after.members)
            self._donor.record(after.commits, partial(self._replay.result, voted.commits), admits)
        return Commit(
            step=after.step,
            number=after.commits,
            replicas=tuple(peer.replica for peer in voted.members if peer.contributing),
            tokens=tokens,
            loss=loss,
            ledger=after.position,
            last=after.finished is not None,
        )
