"""torchft's Manager: a step is opened, reduced in place and put to the vote."""

import enum
import os
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

from danaus.errors import AbortedError, ClosedError, PeerError
from danaus.ft import _rendezvous
from danaus.ft._c10d import ADDING, reduce_op_of
from danaus.ft._in_place import InPlace, Request
from danaus.ft._voter import Rules, Voter
from danaus.ft._work import Work
from danaus.ft.checkpointing import CheckpointTransport
from danaus.ft.futures import future_timeout
from danaus.ft.member import Member, Step
from danaus.ft.process_group import ProcessGroup

_T = TypeVar("_T")

_MINUTE = timedelta(seconds=60)
_QUANTIZABLE = (torch.float32, torch.bfloat16, torch.float16)


class WorldSizeMode(enum.Enum):
    DYNAMIC = 0
    """Every replica of the quorum participates."""
    FIXED_WITH_SPARES = 1
    """Only `min_replica_size` do. The rest add nothing, but apply the result and stay current."""


class ExceptionWithTraceback(Exception):
    def __init__(self, e: Exception) -> None:
        self.original_exception = e
        self.stack_trace = "".join(traceback.format_exception(e))
        super().__init__(f"{e}\n{self.stack_trace}")


class _Phase(enum.Enum):
    BETWEEN_STEPS = enum.auto()
    OPEN = enum.auto()
    LOST = enum.auto()
    """Open, but it has been rejected before `should_commit` was called."""


def _timeout(variable: str, given: timedelta) -> timedelta:
    if not (text := os.environ.get(variable)):
        return given
    if not text.isdecimal():
        raise ValueError(f"{variable} must be whole seconds, not {text!r}")
    return timedelta(seconds=int(text))


class Manager:
    """Manages one rank of one replica. Each step is `start_quorum`, `allreduce`, `should_commit`.

    Args:
        pg: Carries the reductions between replicas.
        load_state_dict, state_dict: Restore and capture what a restarted replica needs.
        min_replica_size: With fewer replicas, no step commits.
        use_async_quorum: Whether a failed quorum is raised by `wait_quorum`, not `start_quorum`.
        timeout: For `wrap_future`. Collectives take the timeout of `pg`.
        quorum_timeout: To wait for a quorum, or for the other replicas' votes.
        connect_timeout: To go without a Lighthouse or a store.
        rank, world_size: Within the replica; by default RANK and WORLD_SIZE.
        store_addr, store_port: The replica's TCPStore; by default MASTER_ADDR and MASTER_PORT.
        lighthouse_addr: By default TORCHFT_LIGHTHOUSE.
        replica_id: The replica's name.
        init_sync: At step 0, all replicas take the state of one.
        max_retries: More failed commits in a row than this raise RuntimeError.
        port, hostname, heartbeat_interval, quorum_retries, checkpoint_transport: Not needed: there
            is no manager server, members reconnect by themselves, and Danaus moves the state.
    """

    def __init__(
        self,
        pg: ProcessGroup,
        load_state_dict: Callable[[Any], object] | None,
        state_dict: Callable[[], Any] | None,
        min_replica_size: int,
        use_async_quorum: bool = True,
        timeout: timedelta = _MINUTE,
        quorum_timeout: timedelta = _MINUTE,
        connect_timeout: timedelta = _MINUTE,
        rank: int | None = None,
        world_size: int | None = None,
        world_size_mode: WorldSizeMode = WorldSizeMode.DYNAMIC,
        store_addr: str | None = None,
        store_port: int | None = None,
        lighthouse_addr: str | None = None,
        replica_id: str | None = None,
        port: int | None = None,
        hostname: str | None = None,
        heartbeat_interval: timedelta = timedelta(milliseconds=100),
        checkpoint_transport: CheckpointTransport[Any] | None = None,
        init_sync: bool = True,
        max_retries: int | None = None,
        quorum_retries: int = 0,
    ) -> None:
        self._rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        self._ranks = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
        if not 0 <= self._rank < self._ranks:
            raise ValueError(f"rank {self._rank} is not one of {self._ranks}")
        has_spares = world_size_mode is WorldSizeMode.FIXED_WITH_SPARES
        if min_replica_size < has_spares:
            raise ValueError(f"min_replica_size cannot be {min_replica_size}")
        self._pg, self._use_async_quorum = pg, use_async_quorum
        self._timeout = _timeout("TORCHFT_TIMEOUT_SEC", timeout)
        self._transport, self._name = checkpoint_transport, replica_id or ""
        self._store = _rendezvous.store_address(store_addr, store_port)
        self._keys: set[str] = set()
        self._in_place = InPlace(pg)
        self._phase = _Phase.BETWEEN_STEPS
        self._error: ExceptionWithTraceback | None = None
        self._quorum_error: Exception | None = None
        self._configured_for: tuple[str, int] | None = None
        self._shrink_only = False
        self._global_weights: Mapping[torch.Tensor, torch.Tensor] = {}

        connect_timeout = _timeout("TORCHFT_CONNECT_TIMEOUT_SEC", connect_timeout)
        identity = _rendezvous.identify(self._store, self._rank, self._ranks, connect_timeout)
        self._voter = Voter(
            lighthouse_addr,
            Rules(min_replica_size, has_spares, max_retries),
            replica=identity.slot,
            incarnation=identity.incarnation,
            name=self._name,
            rank=self._rank,
            ranks=self._ranks,
            init_sync=init_sync,
            timeout=self._timeout.total_seconds(),
            quorum_timeout=_timeout("TORCHFT_QUORUM_TIMEOUT_SEC", quorum_timeout).total_seconds(),
            connect_timeout=connect_timeout.total_seconds(),
        )
        if load_state_dict and state_dict:
            self.register_state_dict_fn("default", load_state_dict, state_dict)

    @property
    def member(self) -> Member:
        """For a `LedgerSampler`, and for `busy` around a long pause. Not in torchft."""
        return self._voter

    @property
    def global_weights(self) -> Mapping[torch.Tensor, torch.Tensor]:
        """Under LocalSGD or DiLoCo, each parameter's shard as of its last sync. Not in torchft."""
        return self._global_weights

    def register_state_dict_fn(
        self, key: str, load_state_dict: Callable[[_T], object], state_dict: Callable[[], _T]
    ) -> None:
        """Adds state that a restarted replica takes from a peer. Loaders run in this order."""
        if key in self._keys:
            raise AssertionError(f"the state {key!r} is already registered")
        self._keys.add(key)
        self._voter.register(f"user.{key}", load_state_dict, state_dict)

    def set_state_dict_fns(
        self, load_state_dict: Callable[[_T], object], state_dict: Callable[[], _T]
    ) -> None:
        self.register_state_dict_fn("set_state_dict_fns", load_state_dict, state_dict)

    def disallow_state_dict_read(self) -> None:
        """Needs no lock: state is read only while the training thread is inside the manager."""

    def allow_state_dict_read(self) -> None:
        """See `disallow_state_dict_read`."""

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: timedelta | None = None
    ) -> None:
        """Opens a step. The quorum came with the last vote, so this waits only to join or heal.

        A replica without the state always heals, here. `shrink_only` lets no replica join when this
        step is decided.
        """
        if not self._keys:
            raise ValueError(
                "no state is registered, so a restarted replica could not be healed: give"
                " load_state_dict and state_dict, or call register_state_dict_fn"
            )
        self._deliver_all()
        self._in_place.reset()
        self._error = self._quorum_error = self._voter.error = None
        self._shrink_only = shrink_only
        try:
            with self._voter.patience(timeout):
                step = self._voter.refresh_together()
            if step is None:
                raise ClosedError("the Lighthouse has ended the run")
        except (RuntimeError, TimeoutError) as error:
            self._quorum_error = error
            if not self._use_async_quorum:
                raise
        else:
            self._phase = _Phase.OPEN
            self._configure(step)

    def wait_quorum(self) -> None:
        if self._quorum_error:
            raise self._quorum_error
        if self._voter.latest is None:
            raise AssertionError("there is no quorum to wait for: call start_quorum first")

    def allreduce(
        self,
        tensor: torch.Tensor,
        should_quantize: bool = False,
        reduce_op: Any = dist.ReduceOp.AVG,
    ) -> dist.Work:
        """Reduces `tensor` over the participants, in place once the work is waited for.

        A failure is not raised. It spoils the step, and leaves the tensor as it was.
        """
        op = reduce_op_of(reduce_op)
        if op == dist.ReduceOp.AVG and not tensor.is_floating_point():
            raise ValueError(f"only floating-point tensors can be averaged, not {tensor.dtype}")
        self.wait_quorum()
        if self._error:
            return Work(tensor)
        quantize = should_quantize and op in ADDING and tensor.dtype in _QUANTIZABLE
        request = Request(tensor, op, quantize)
        self._in_place.pending.append(request)
        self._start([request])
        # Nothing may be left to another thread, since a second try takes a vote.
        return Work(tensor, lambda: self._deliver(request))

    def should_commit(self, timeout: timedelta | None = None) -> bool:
        """Votes, and tells whether to step the optimizer. Every rank calls it once a step."""
        self.wait_quorum()
        if self._phase is _Phase.BETWEEN_STEPS:
            raise AssertionError("there is no step to commit: call start_quorum first")
        try:
            with self._voter.patience(timeout):
                return self._decide()
        finally:
            self._phase = _Phase.BETWEEN_STEPS

    def report_error(self, e: Exception) -> None:
        """Spoils the present step for all replicas. The first error is the one that is kept."""
        if self._error:
            return
        self._error = ExceptionWithTraceback(e)
        self._voter.spoil(e)
        if self._phase is _Phase.OPEN:
            # No more reductions come from here, so peers should not wait for them.
            self._voter.group.abort()

    def errored(self) -> ExceptionWithTraceback | None:
        return self._error

    def wrap_future(
        self, fut: Future[_T], default: _T, timeout: timedelta | None = None
    ) -> Future[_T]:
        """A future that reports a failure or a timeout of `fut`, and then gives `default`."""

        def outcome(done: Future[_T]) -> _T:
            try:
                return done.value()
            except Exception as error:
                self.report_error(error)
                return default

        return future_timeout(fut, timeout or self._timeout).then(outcome)

    def state_dict(self) -> dict[str, int]:
        return self._voter.counters.copy()

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Before the first quorum, the replicas with the highest step become the others' donors."""
        self._voter.counters.update({name: state_dict[name] for name in self._voter.counters})

    def current_step(self) -> int:
        return self._voter.counters["step"]

    def batches_committed(self) -> int:
        """The sum of the numbers of participants, over all commits."""
        return self._voter.counters["batches_committed"]

    def num_participants(self) -> int:
        return self._voter.participants

    def participating_rank(self) -> int | None:
        return self._voter.place

    def is_participating(self) -> bool:
        return self._voter.place is not None

    def shutdown(self, wait: bool = True) -> None:
        """Leaves the run. The other replicas go on at once."""
        self._voter.close()
        if self._transport:
            self._transport.shutdown(wait)

    def _follow_round(self) -> None:
        """Keeps `allreduce` and the process group usable while LocalSGD or DiLoCo do the voting."""
        self._deliver_all()
        self._in_place.reset()
        self._error = None
        if self._voter.latest and self._pg._adopt(self._voter.group):
            self._configure(self._voter.latest)

    def _configure(self, step: Step) -> None:
        group = self._voter.group
        if self._configured_for == (group.address, step.epoch):
            return
        try:
            with self._voter.waiting():
                store, global_ranks = f"{self._store}/torchft/{step.epoch}/{self._rank}", None
                if not self._pg._adopt(group):
                    store, global_ranks = _rendezvous.introduce(
                        group, self._store, self._name, self._rank, self._ranks
                    )
                place = step.index, len(step.replicas), step.quorum_id, self._rank, self._ranks
                self._pg.configure(store, self._name, *place, global_ranks)
            self._configured_for = group.address, step.epoch
        except (RuntimeError, OSError) as error:
            self.report_error(error)

    def _start(self, requests: list[Request]) -> None:
        try:
            for request in requests:
                self._in_place.start(request, self.is_participating())
        except Exception as error:
            self.report_error(error)

    def _deliver(self, request: Request) -> None:
        while not self._error and request in self._in_place.pending:
            try:
                with self._voter.waiting():
                    self._in_place.deliver(
                        request, self.num_participants(), self.is_participating()
                    )
            except (AbortedError, PeerError) as error:
                self._try_again(error)
            except Exception as error:
                self.report_error(error)

    def _deliver_all(self) -> None:
        if self._in_place.pending:
            self._deliver(self._in_place.pending[-1])

    def _try_again(self, error: Exception) -> None:
        """Repeats the reductions with whoever is left, unless an earlier result has been used.

        Several ranks cannot do so: one might have used a result, and be waiting for the others.
        """
        if self._phase is not _Phase.OPEN or self._in_place.delivered or self._ranks > 1:
            self.report_error(error)
            return
        decision = self._voter.vote(broken=True, shrink_only=self._shrink_only)
        step = self._voter.refresh() if decision.step else None
        if step is None:
            self._phase = _Phase.LOST
            self.report_error(error)
            return
        self._configure(step)
        if not self._error:
            self._start(self._in_place.pending)

    def _decide(self) -> bool:
        self._deliver_all()
        if error := self._pg.errored():
            self.report_error(error)
        if self._phase is _Phase.LOST:
            return False
        sums = self._in_place
        if not sums.finite:
            self.report_error(FloatingPointError("a reduced gradient is not finite"))
        return self._voter.conclude(nonfinite=sums.culprit, shrink_only=self._shrink_only)
