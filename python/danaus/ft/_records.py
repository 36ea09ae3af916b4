"""What a member tells its training loop. `danaus.ft.member` exports its classes."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from danaus.errors import FencedError


class EvictedError(FencedError):
    """This replica is out of the run. The first cause may lie in another process."""


class StateLostError(EvictedError):
    """Every replica that held the state is gone, so the run must go back to a checkpoint."""


class PreemptedError(EvictedError):
    """This replica has left the run after a commit, because its host is being taken away."""


class PoisonedError(EvictedError):
    """A microbatch gave a non-finite gradient twice. The last commit's state is intact."""


@dataclass(frozen=True)
class Step:
    """The coming commit, as the Lighthouse last described it."""

    number: int
    """Commits so far."""
    optimizer_steps: int
    """Optimizer steps in those commits."""
    length: int
    """Optimizer steps in this one."""
    quorum_id: int
    epoch: int
    """Rises with each attempt at a reduction: a result of an earlier epoch cannot commit."""
    replicas: tuple[int, ...]
    index: int
    """This replica's place in `replicas`, and in the member's group."""
    contributors: tuple[int, ...]
    """The places of those that give the reduction an input. The others still receive the result,
    vote, and apply it."""
    batches: tuple[int, ...]
    """This replica's microbatches that are not yet committed. They only grow, within a `deal`."""
    deal: int
    """When it changes, the work done since the last commit is void."""
    first_batch: int
    """In exact mode, the lowest microbatch of the whole step."""
    last: bool
    """This commit ends the run."""
    missed: int = 0
    """How many of its `length` steps had passed when this replica joined it."""

    @property
    def contributing(self) -> bool:
        return self.index in self.contributors


@dataclass(frozen=True)
class Commit:
    step: int
    """Optimizer steps so far, with this commit's."""
    number: int
    """Commits so far, with this one."""
    replicas: tuple[int, ...]
    """Those that contributed."""
    tokens: int
    """This replica's."""
    loss: float | None
    """This rank's mean."""
    ledger: bytes
    """Save it with the state that this commit leads to, and give it to `Member.join`."""
    last: bool


class Outcome(enum.Enum):
    COMMIT = "commit"
    """Apply the result."""
    REDO = "redo"
    """The members changed: reduce again, and vote again."""
    REJECT = "reject"
    """Some rank voted against, or this replica was evicted and is about to rejoin."""


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    step: Step | None
    """The step now in force. If None, `Member.begin` tells what follows."""
    commit: Commit | None = None


@dataclass(frozen=True)
class HealReport:
    donors: tuple[int, ...]
    step: int
    """The optimizer step at which this replica was level with the others."""
    bytes: int
    seconds: float
    transport: str
    replayed: int
    """Commits that it applied on top of the snapshot."""
    waited: float
    """Seconds for which it was in the quorum without the state. The others wait no longer."""

    @property
    def rate(self) -> float:
        """Bytes a second, over the whole heal."""
        return self.bytes / self.seconds


@dataclass(frozen=True)
class Replay:
    """How a joiner repeats a commit that it missed, which lets it heal outside the quorum.

    Both functions take the number of commits before that one, and run on the training thread.
    """

    result: Callable[[int], Sequence[torch.Tensor]]
    """The tensors that hold that commit's reduced result: read on a donor, filled on a joiner."""
    apply: Callable[[int], object]
    """Does with them what a member does after that commit."""
    rounds: bool = False
    """Local state changes between commits, where `apply` does not follow it. So the joiner takes
    its snapshot within a round, and the small values of local state again as it enters."""
    healed: Callable[[], object] | None = None
    """Runs at the end of each heal."""
    reached: Callable[[], int] | None = None
    """With it, a joiner takes part in the round that is under way. It gives the optimizer steps
    that the donor of the local state had taken."""


def as_eviction(error: FencedError) -> EvictedError:
    if isinstance(error, EvictedError):
        return error
    return (StateLostError if "evicted: state_lost" in str(error) else EvictedError)(str(error))
