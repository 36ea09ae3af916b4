"""The Lighthouse and its members. Each runs on a thread of its own, and no wait holds the GIL.

Addresses are `host:port` or `http://host:port`, on loopback. Both ends read the job's key from
`key_file`, else from DANAUS_KEY_FILE, else from a private file that is made on first use.
"""

from typing import Any, Literal, final

@final
class Peer:
    """A replica that is connected with all its ranks."""

    @property
    def replica(self) -> int: ...
    @property
    def incarnation(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def data(self) -> bytes:
        """What its rank of the same number as ours gave to `Member`."""

    @property
    def holder(self) -> bool:
        """It holds the last committed state, or will once it applies the last commit."""

    @property
    def contributing(self) -> bool:
        """If not, it adds nothing to the sum, but receives it, votes and applies it."""

    @property
    def since(self) -> int:
        """The number of commits when it connected."""

@final
class Plan:
    """The run as the Lighthouse last described it to this rank."""

    @property
    def serial(self) -> int:
        """Rises with each plan that this rank receives."""

    @property
    def quorum_id(self) -> int:
        """Rises when the members change. The first quorum is 1."""

    @property
    def epoch(self) -> int:
        """Rises when the members change or an attempt fails: configure the collective with it."""

    @property
    def commits(self) -> int:
        """A vote was committed exactly when the next plan has one more."""

    @property
    def step(self) -> int:
        """Optimizer steps committed so far."""

    @property
    def steps(self) -> int:
        """Optimizer steps in the coming commit: `steps_per_commit`, or what is left of the run."""

    @property
    def step_seconds(self) -> float:
        """The usual time between commits, or 0 before the first."""

    @property
    def failures(self) -> int:
        """Attempts that a vote has rejected since the last commit."""

    @property
    def members(self) -> tuple[Peer, ...]:
        """The quorum, by replica. Those that are not holders must heal before they vote yes."""

    @property
    def joiners(self) -> tuple[Peer, ...]:
        """Replicas outside the quorum. Nobody waits for them."""

    @property
    def me(self) -> Peer: ...
    @property
    def index(self) -> int | None:
        """Our place in `members`, or None while we are outside."""

    @property
    def founding(self) -> bool:
        """Nobody held the state when this replica connected, so it must bring one to `enter`.
        The same on all its ranks, and never changes."""

    @property
    def batches(self) -> tuple[int, ...]:
        """This replica's microbatches that are not yet committed, in the order to compute them.
        Between commits the list only grows at its end, unless `deal` changes."""

    @property
    def deal(self) -> int:
        """Rises when a non-finite vote takes our batches back: forget all work since the last
        commit."""

    @property
    def position(self) -> bytes:
        """The counters and the ledger at the last commit, for a checkpoint."""

    @property
    def first_batch(self) -> int:
        """In exact mode, the microbatch that is leaf 0 of the coming step's tree."""

    @property
    def paused(self) -> bool:
        """The quorum is below `min_replicas`: no vote is answered until a joiner enters."""

    @property
    def last(self) -> bool:
        """The coming commit ends the run. If it turns true between commits, `epoch` rises."""

    @property
    def finished(self) -> Literal["done", "stopped", "poisoned"] | None:
        """The run is over at `commits`, and there is nothing to vote on. Plans still follow
        joiners as they come and go, so that holders can serve them before closing."""

    @property
    def poisoned(self) -> int | None:
        """The microbatch that ended the run."""

@final
class Member:
    """One rank's connection to the Lighthouse, which it makes again if that is replaced.

        plan = member.latest()
        ...                        # plan.founding: build or load the state; else start to heal
        member.enter(...)
        plan = member.next_plan()
        while not plan.finished:
            ...                    # not plan.me.holder: heal up to plan.commits
            ...                    # compute what is new in plan.batches; reduce in plan.epoch
            member.vote(plan, ...)
            voted, plan = plan, member.next_plan()
            if plan.commits > voted.commits:
                ...                # apply the result

    Ranks of one replica see the same commits, but may skip different epochs in between.

    Calls raise FencedError ("... was evicted: REASON ...") once this incarnation is out,
    AuthenticationError for a wrong key, ValueError if it does not fit the run, PeerError after
    `connect_timeout` seconds with no Lighthouse, and ClosedError. A wait that raises TimeoutError
    may be repeated.
    """

    def __init__(
        self,
        address: str,
        *,
        replica: int | None = None,
        incarnation: int,
        rank: int = 0,
        ranks: int = 1,
        name: str = "",
        data: bytes = b"",
        abort_hook: object | None = None,
        connect_timeout: float | None = 60.0,
        key_file: str | None = None,
    ) -> None:
        """Does not wait. With no `replica`, the Lighthouse picks one, and `incarnation` is a random
        number below 2**63 that the replica's ranks share. `data` is at most 1,024 bytes.

        `abort_hook` is `Group.abort_hook()`. It fires for each epoch that can no longer commit, and
        for all of them on eviction.
        """

    @property
    def siblings(self) -> tuple[bytes, ...]:
        """The `data` of each of this replica's ranks. Empty before the first plan."""

    def latest(self, timeout: float | None = None, *, after: int = 0) -> Plan:
        """The newest plan, once its `serial` is above `after`. The first comes when all this
        replica's ranks have connected. Joiners get one for each commit too."""

    def enter(
        self,
        *,
        position: bytes | None = None,
        commits: int = 0,
        microbatches: int = 0,
        steps_per_commit: int = 1,
        exact: bool = False,
        init_sync: bool = False,
        contribute: bool = True,
        at_once: bool = False,
    ) -> None:
        """Asks for a place in the quorum, which is given when all ranks have asked. Does not wait.

        A founding replica offers its state: that of `position`, or else of `commits` commits with
        a new ledger. The furthest offers hold the state (only the first, with `init_sync` at commit
        0) and the other founders heal. Everyone else enters as a non-holder: at the next commit or
        rejected attempt, or without delay if `at_once` or the quorum is paused. Without
        `contribute`, a non-holder contributes only after its first commit.

        All replicas give the same `microbatches`, `steps_per_commit` and `exact`. Each contributor
        is dealt `microbatches` for each step of a commit; with `exact`, they share that many.
        """

    def next_plan(self, timeout: float | None = None) -> Plan:
        """The newest plan, once we are in its quorum and have not voted on it, or it is
        finished."""

    def vote(
        self,
        plan: Plan,
        ok: bool = True,
        *,
        tokens: int = 0,
        loss: float | None = None,
        nonfinite: bool = False,
        microbatch: int | None = None,
        digest: int | None = None,
        used: int | None = None,
        want: int | None = None,
        shrink_only: bool = False,
        cut_off: int = 0,
    ) -> None:
        """Votes once for each epoch and commit; on an outdated plan it is ignored. Does not wait.

        `ok` says that this rank holds the state and the whole, finite result. One vote against
        aborts the epoch everywhere, and a new one starts when all have voted.

        `tokens` are this rank's own, and `loss` their mean. `nonfinite` says that this rank's own
        gradient is not finite, and `microbatch` which one caused it, if known. `digest` is 64 bits
        of this rank's shared state at `plan.commits`; a replica that differs from most is evicted.
        Only the first `used` of `plan.batches` commit (default: all); the rest stay, and are topped
        up to `want` (default: one commit's worth). `shrink_only` lets no joiner in this time.
        `cut_off` has bit `i` set if a collective failed and `plan.members[i]` could not be reached.
        """

    def healed(self) -> None:
        """Says that this rank holds the state of the quorum that it is in, ahead of its vote."""

    def progress(self, activity: Literal["working", "waiting", "busy"] = "working") -> None:
        """Shows that the training thread lives. It sends nothing: call it each microbatch.

        "waiting" (for peers, in a collective) and "busy" (healing, saving, evaluating) excuse a
        lack of progress until the next call or vote.
        """

    def confirm(self, timeout: float | None = None) -> None:
        """Asks the Lighthouse whether this is still a member: do so before publishing anything."""

    def close(self, failed: bool = False) -> None:
        """Leaves, which evicts the whole replica: as "left", or as "died" if `failed`."""

@final
class Lighthouse:
    """Serves from construction. On the `state_file` of one that was killed, it takes over its run.

    `replicas` is how many the first quorum waits for, up to `join_timeout` seconds from the first
    offer; None waits only for those connected. Giving it also promises a supervisor, which
    answers `stalled` events. `hang_timeout` None takes the limit from step times.
    """

    def __init__(
        self,
        bind: str = "127.0.0.1:0",
        *,
        state_file: str | None = None,
        replicas: int | None = None,
        min_replicas: int = 1,
        total_steps: int | None = None,
        join_timeout: float | None = 60.0,
        heartbeat_timeout: float | None = 5.0,
        hang_timeout: float | None = None,
        keep_events: bool = True,
        key_file: str | None = None,
    ) -> None: ...
    @property
    def address(self) -> str:
        """`127.0.0.1:port`"""

    def events(self, after: int = 0, timeout: float | None = None) -> list[dict[str, Any]]:
        """Events numbered above `after`, or [] at the timeout. Those up to `after` are forgotten.

        Each has `number` (from 1), `t` (Unix seconds), `event`, `step`, and:

        founded     (a first quorum follows; after `state_lost` it is a rollback to `step`)
        quorum      quorum_id, replicas
        commit      quorum_id, replicas, batches, tokens, loss (or None)
        evicted     replica, incarnation, reason: died, left, replaced, silent, hang, nan,
                    diverged, given_up, refused, state_lost or unreachable
        stalled     replica, incarnation, reason: silent or hang. It is not evicted, since no other
                    holder responds; kill it to go back to a checkpoint
        nonfinite   replica, incarnation, microbatch (or None). It is evicted once that microbatch
                    has committed elsewhere
        poisoned    microbatch; `step` is the one that cannot commit
        state_lost  reason: why the last holder went. All joiners are evicted too
        finished    reason: done, stopped or poisoned
        unsaved     cause: the state file cannot be written. The run goes on, but until a write
                    succeeds no replacement can take it over
        """

    def status(self) -> dict[str, Any]:
        """`term`, `quorum_id`, `commits`, `step`, `finished`, and the lists of replicas `members`,
        `holders` and `joiners`."""

    def confirm_dead(self, replica: int, incarnation: int) -> None:
        """Evicts that incarnation, or bars it if it has yet to connect."""

    def give_up(self, replica: int) -> None:
        """Evicts the replica, which a first quorum no longer waits for."""

    def request_stop(self) -> None:
        """Makes the coming commit the last. With no quorum, or a paused one, it ends at once."""

    def close(self) -> None: ...

# For torchft's LighthouseClient, whose quorums are apart from those of members.

def reach(address: str, timeout: float | None, /) -> None: ...
def heartbeat(address: str, name: str, timeout: float | None, /) -> None: ...
def roll_call(
    address: str, name: str, data: bytes, shrink_only: bool, timeout: float | None, /
) -> tuple[int, list[tuple[str, bytes]]]:
    """Waits for a quorum, and gives its id and each participant's name and data."""
