"""A member that keeps torchft's rules and counters, whichever loop does the voting."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from danaus import _quorum
from danaus.errors import AbortedError, PeerError
from danaus.ft.member import Decision, HealReport, Member, Outcome, Step

_log = logging.getLogger("danaus.ft")
_quorums = logging.getLogger("torchft_quorums")
_commits = logging.getLogger("torchft_commits")
_errors = logging.getLogger("torchft_errors")


@dataclass(frozen=True)
class Rules:
    min_replicas: int
    has_spares: bool
    max_retries: int | None


class Voter(Member):
    def __init__(self, lighthouse: str | None, rules: Rules, **options: Any) -> None:
        super().__init__(
            lighthouse,
            min_replicas=rules.min_replicas,
            rejoin=True,
            on_heal=self._note_heal,
            **options,
        )
        self._rules = rules
        self._failures = 0
        self._warned = ""
        self.counters = {"step": 0, "batches_committed": 0}
        self.heals = 0
        self.error: Exception | None = None
        """Spoils the next vote."""
        self.latest: Step | None = None
        self._drawn: Step | None = None
        # The plan that a Manager's step is being voted on.
        self._voting: _quorum.Plan | None = None
        self.participants = 0
        self.place: int | None = None
        """Among the participants. Like their number, it lasts until the next step is opened."""
        self.loop = {"in_step": False}
        """Whether the state was taken within an inner optimizer's step, or before the loop."""
        self.register("torchft", self.counters.update, self.counters.copy)
        self.register("torchft.loop", self.loop.update, self.loop.copy)

    def join(self, initialize: Callable[[], bytes | None] | None = None, *, step: int = 0) -> None:
        self.counters["step"] = step or self.counters["step"]
        super().join(initialize, step=self.counters["step"])

    def begin(self) -> Step | None:
        """A Manager only refreshes, so this is the step whose data a sampler has drawn."""
        self._drawn = super().begin()
        return self._drawn

    def refresh(self) -> Step | None:
        return self._note(super().refresh())

    def refresh_together(self) -> Step | None:
        """Gives all ranks of the replica the same step. In different epochs, one could wait for a
        peer that waits, in a collective of its own replica, for the peer of another."""
        while True:
            step = self.refresh()
            epoch = step.epoch if step else 0
            highest, lowest = self._siblings.highest(epoch, -epoch)
            if highest == -lowest:
                return step

    def vote(self, *, reject: bool = False, **ballot: Any) -> Decision:
        """For a Manager, the decision has a step only while the Lighthouse has decided nothing."""
        participants = self.participants
        reject, self.error = reject or self.error is not None or self._data_changed(), None
        self._voting = voting = None if self._replay else self._plan
        try:
            decision = super().vote(reject=reject, **ballot)
        finally:
            self._voting = None
        if voting and decision.step:
            return decision
        self._log(_commits, commit_result=decision.commit is not None)
        if decision.commit:
            self.counters["step"] += 1
            self.counters["batches_committed"] += participants
            self._failures = 0
        elif decision.outcome is Outcome.REJECT:
            self._failures += 1
            if self._rules.max_retries is not None and self._failures > self._rules.max_retries:
                raise RuntimeError(
                    f"{self._failures} commits in a row have failed, and max_retries is"
                    f" {self._rules.max_retries}"
                )
        return decision

    def conclude(self, **ballot: Any) -> bool:
        """Votes until the step commits or is rejected for all (Q1).

        If the members change first, others may be repeating the step. Were they to commit it in
        our next turn of the loop, a schedule that moves with each turn would differ for good.
        """
        decision = self.vote(**ballot)
        while decision.step:
            decision = self.vote(reject=True, **ballot)
        return decision.commit is not None

    def spoil(self, error: Exception) -> None:
        self.error = error
        self._log(_errors, error=str(error))
        # A mistake that spoils every step would otherwise look like a hang.
        warning = f"step {self.counters['step']} cannot commit: {type(error).__name__}: {error}"
        if warning != self._warned and not isinstance(error, AbortedError | PeerError):
            self._warned = warning
            _log.warning("%s", warning)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Waiting for peers is no hang."""
        self._link.progress("waiting")
        try:
            with self._pace.waiting():
                yield
        finally:
            self.progress()

    @contextmanager
    def patience(self, timeout: timedelta | None) -> Iterator[None]:
        usual = self._quorum_timeout
        if timeout is not None:
            self._quorum_timeout = timeout.total_seconds()
        try:
            yield
        finally:
            self._quorum_timeout = usual

    def _adopt(self, plan: _quorum.Plan) -> Step | None:
        # The loop has yet to finish the rejected turn, so joiners get the state as the next opens.
        if self._voting and plan.failures > self._voting.failures:
            return None
        return super()._adopt(plan)

    def _next_plan(self) -> _quorum.Plan:
        # Nor may a joiner that this very vote lets in be served while we wait for its outcome.
        if self._voting and all(peer.holder for peer in self._voting.members):
            return self._link.next_plan(self._quorum_timeout)
        return super()._next_plan()

    def _data_changed(self) -> bool:
        """Whether a commit would count microbatches that were dealt after the draw (Q5)."""
        drawn, now = self._drawn, self._step
        return bool(now and now.batches and (not drawn or drawn.batches != now.batches))

    def _note(self, step: Step | None) -> Step | None:
        if step is None:
            return None
        chosen = step.contributors[: self._rules.min_replicas if self._rules.has_spares else None]
        self.participants = len(chosen)
        self.place = chosen.index(step.index) if step.index in chosen else None
        before, self.latest = self.latest, step
        if before is None or before.quorum_id != step.quorum_id:
            self._log(_quorums)
        return step

    def _note_heal(self, report: HealReport) -> None:
        self.heals += 1

    def _log(self, logger: logging.Logger, **more: Any) -> None:
        if logger.isEnabledFor(logging.INFO):
            facts = {
                "job_id": os.environ.get("JOB_ID", "unknown"),
                "replica_id": self._name,
                "rank": self.rank,
                "quorum_id": self.latest.quorum_id if self.latest else 0,
                "step": self.counters["step"],
            }
            logger.info("%s", facts | more, extra=facts | more)
