"""The collectives of one attempt at a commit, and the vote that follows from them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from danaus import _collective
from danaus.errors import DanausError
from danaus.ft._c10d import mention_detour
from danaus.ft.member import Decision, Member, Step


@dataclass(frozen=True)
class _Average:
    work: _collective.Work
    input: torch.Tensor | None
    output: torch.Tensor
    scale: float

    def may_have_spoiled(self, members: int) -> bool:
        """A sum is not finite only if a term is not, or is too large for all to be like it."""
        if self.input is None or not self.input.numel():
            return False
        largest = self.input.abs().max().item() * self.scale / (self.work.weight or 1)
        return not largest * 2 * members < torch.finfo(self.input.dtype).max


def _are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    # The norms take one pass and one wait for the device, but may overflow.
    if not tensors or torch.stack(torch._foreach_norm(list(tensors))).isfinite().all():
        return True
    return all(tensor.isfinite().all() for tensor in tensors)


class Reduction:
    def __init__(self, member: Member, step: Step) -> None:
        self._member, self._index, self._members = member, step.index, len(step.replicas)
        self.group, self.epoch = member.group, step.epoch
        self.works: list[_collective.Work] = []
        self.unreduced: Sequence[torch.Tensor] = ()
        """Gradients that are their own average, as this member is the only one."""
        self._averages: list[_Average] = []

    def average(
        self, input: torch.Tensor | None, output: torch.Tensor, weight: float, scale: float = 1.0
    ) -> None:
        work = self.group.allreduce(
            input, output, op="avg", scale=scale, weight=weight, direct=True
        )
        self.works.append(work)
        self._averages.append(_Average(work, input, output, scale))

    def abandon(self) -> None:
        """Ends its epoch, since the others may have counted it. Then its tensors are free."""
        if self.works:
            self.group.abort(before=self.epoch + 1)
        # A regrouping fails those that are queued at once, before the one that is running.
        for work in self.works:
            with suppress(DanausError, TimeoutError):
                work.wait()

    def vote(
        self,
        culprit: Callable[[], int | None],
        tokens: int,
        loss: Callable[[], float | None],
        used: int | None = None,
        guilty: bool = False,
    ) -> Decision:
        """`culprit` names the microbatch that made our input non-finite. `guilty` says that there
        is one, even if the input does not show it."""
        if not all(map(self._member.wait, self.works)):
            self.abandon()
            return self._member.vote(broken=True)
        for average in self._averages[:1]:
            mention_detour(average.work)
        # What has stayed on the GPU has met none of the host's kernels, which check as they add.
        direct = [average for average in self._averages if average.work.direct]
        spoiled_directly = not _are_finite([average.output for average in direct])
        if spoiled_directly:
            guilty |= any(average.may_have_spoiled(self._members) for average in direct)
        guilty |= not _are_finite(self.unreduced)
        spoiled = [work.nonfinite for work in self.works if not work.finite]
        if not (spoiled or spoiled_directly or guilty):
            return self._member.vote(tokens=tokens, loss=loss(), used=used)
        blamed = set().union(*spoiled)
        # A sum that overflows is nobody's fault alone, but it must not be tried for ever.
        if guilty or self._index in blamed or (spoiled and not blamed):
            return self._member.vote(nonfinite=True, batch=culprit())
        return self._member.vote(reject=True)
