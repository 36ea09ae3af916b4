"""The collectives of one attempt at a commit, and the vote that follows from them."""

from collections.abc import Callable
from contextlib import suppress

from danaus import _collective
from danaus.errors import DanausError
from danaus.ft.member import Decision, Member, Step


class Reduction:
    def __init__(self, member: Member, step: Step) -> None:
        self._member, self._group, self._index = member, member.group, step.index
        self.epoch = step.epoch
        self.works: list[_collective.Work] = []

    def abandon(self) -> None:
        """Ends its epoch, since the others may have counted it. Then its tensors are free."""
        if self.works:
            self._group.abort(before=self.epoch + 1)
            with suppress(DanausError, TimeoutError):
                self.works[-1].wait()

    def vote(
        self,
        culprit: Callable[[], int | None],
        tokens: int,
        loss: float | None,
        used: int | None = None,
        guilty: bool = False,
    ) -> Decision:
        """`culprit` names the microbatch that made our input non-finite. `guilty` says that there
        is one, even if the input does not show it."""
        if not all(map(self._member.wait, self.works)):
            self.abandon()
            return self._member.vote(broken=True)
        spoiled = [work.nonfinite for work in self.works if not work.finite]
        if not (spoiled or guilty):
            return self._member.vote(tokens=tokens, loss=loss, used=used)
        blamed = set().union(*spoiled)
        # A sum that overflows is nobody's fault alone, but it must not be tried for ever.
        if guilty or self._index in blamed or not blamed:
            return self._member.vote(nonfinite=True, batch=culprit())
        return self._member.vote(reject=True)
