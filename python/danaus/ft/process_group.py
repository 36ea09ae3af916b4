"""Process groups between replicas, which take a new membership with each quorum."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from danaus import _collective
from danaus.errors import AbortedError
from danaus.ft._c10d import Collectives, reduce_op_of
from danaus.ft._work import Work

if TYPE_CHECKING:
    from danaus.ft.manager import Manager

    # torch's stubs describe overloads that a process group written in Python does not have.
    _TorchProcessGroup = Any
else:
    _TorchProcessGroup = dist.ProcessGroup

_TIMEOUT = timedelta(seconds=60)


def _duration(timeout: float | timedelta) -> timedelta:
    return timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)


def create_store_client(store_addr: str, timeout: timedelta) -> Store:
    """Connects to the TCPStore at `host:port/prefix`."""
    address, _, prefix = store_addr.partition("/")
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(f"a store's address is host:port/prefix, not {store_addr!r}")
    store = TCPStore(host.strip("[]"), int(port), timeout=timeout, wait_for_workers=False)
    return PrefixStore(prefix, store)


class ProcessGroup(_TorchProcessGroup):  # type: ignore[misc]
    """A torch process group that can be configured again with other members."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        super().__init__(rank, size)
        self._group_name: str | None = None

    def _run(self, collective: str, *arguments: Any) -> dist.Work:
        """Where every collective goes that a subclass does not define."""
        raise NotImplementedError(f"{type(self).__name__} has no {collective}")

    def _adopt(self, group: _collective.Group) -> bool:
        """Offers a group that a Manager keeps configured. True if no store is needed then."""
        return False

    def _allreduce_quantized(self, tensors: Sequence[Tensor], opts: Any) -> dist.Work:
        """Only Danaus's own collectives quantize; the rest reduce at full precision."""
        return self.allreduce_coalesced(tensors, opts)

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        """Drops the old members and waits for the new, who meet in the store at `store_addr`.

        That is `host:port/prefix`, with a prefix that was never used before.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot be configured")

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work:
        return self._run("allreduce", tensors, opts)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work:
        return self._run("allreduce_coalesced", tensors, opts)

    def allgather(
        self,
        output_tensors: Sequence[Sequence[Tensor]],
        input_tensor: Sequence[Tensor],
        opts: Any = None,
    ) -> dist.Work:
        return self._run("allgather", output_tensors, input_tensor, opts)

    def allgather_into_tensor_coalesced(
        self, output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._run("allgather_into_tensor_coalesced", output_tensors, input_tensors, opts)

    def reduce_scatter(
        self,
        output_tensors: Sequence[Tensor],
        input_tensors: Sequence[Sequence[Tensor]],
        opts: Any = None,
    ) -> dist.Work:
        return self._run("reduce_scatter", output_tensors, input_tensors, opts)

    def reduce_scatter_tensor_coalesced(
        self, output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._run("reduce_scatter_tensor_coalesced", output_tensors, input_tensors, opts)

    def alltoall_base(
        self,
        output_buffer: Tensor,
        input_buffer: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        buffers = output_buffer, input_buffer
        return self._run("alltoall_base", *buffers, output_split_sizes, input_split_sizes, opts)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run("barrier", opts)

    def broadcast(self, tensor_list: Sequence[Tensor], opts: Any) -> dist.Work:
        return self._run("broadcast", tensor_list, opts)

    def broadcast_one(self, tensor: Tensor, root: int) -> dist.Work:
        opts = dist.BroadcastOptions()
        opts.rootRank = root
        return self.broadcast([tensor], opts)

    def send(self, tensors: Sequence[Tensor], dst_rank: int, tag: int) -> dist.Work:
        return self._run("send", tensors, dst_rank, tag)

    def recv(self, tensors: Sequence[Tensor], src_rank: int, tag: int) -> dist.Work:
        return self._run("recv", tensors, src_rank, tag)

    # What all_gather_into_tensor and reduce_scatter_tensor call; the name depends on the version.
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single

    def getBackendName(self) -> str:
        raise NotImplementedError(f"{type(self).__name__} has no backend name")

    def register(self, name: str) -> "ProcessGroup":
        """Gives this group the name that `dist.all_reduce` and functional collectives need."""
        backend = f"{self.getBackendName()}:{name}"
        dist.Backend.register_backend(backend, lambda *_: self, devices=["cpu", "cuda"])
        dist.new_group([dist.get_rank()], backend=backend, group_desc=backend)
        return self

    def unregister(self) -> None:
        dist.destroy_process_group(self)

    @property
    def group_name(self) -> str:
        if self._group_name is None:
            raise ValueError("the process group has no name until it is registered")
        return self._group_name

    def _set_group_name(self, name: str) -> None:
        self._group_name = name

    def abort(self) -> None:
        """Cancels what is pending. The group is of no use until it is configured again."""

    def shutdown(self) -> None:
        """Lets go of the members."""

    def errored(self) -> Exception | None:
        """A failure that no `Work` has reported."""
        return None

    def set_timeout(self, timeout: timedelta) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no timeout")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ProcessGroupWrapper(ProcessGroup):
    """Passes all calls to `pg`, or to what a subclass's `_create_pg` makes for each membership."""

    def __init__(self, timeout: timedelta = _TIMEOUT, pg: ProcessGroup | None = None) -> None:
        super().__init__()
        self._timeout = timeout
        self._pg: Any = pg

    @property
    def parent(self) -> Any:
        if self._pg is None:
            raise RuntimeError("the process group has no members until it is configured")
        return self._pg

    def _create_pg(self, store: Store, rank: int, world_size: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} wraps no process group")

    def _run(self, collective: str, *arguments: Any) -> dist.Work:
        if arguments[-1] is None and not isinstance(self._pg, ProcessGroup | Collectives):
            arguments = arguments[:-1]  # Torch's own groups take no None for options.
        work: dist.Work = getattr(self.parent, collective)(*arguments)
        return work

    def _adopt(self, group: _collective.Group) -> bool:
        return isinstance(self._pg, ProcessGroup) and self._pg._adopt(group)

    def _allreduce_quantized(self, tensors: Sequence[Tensor], opts: Any) -> dist.Work:
        if isinstance(self._pg, ProcessGroup | Collectives):
            return self._run("_allreduce_quantized", tensors, opts)
        return super()._allreduce_quantized(tensors, opts)

    def configure(
        self, store_addr: str, replica_id: str, rank: int, world_size: int, *more: Any, **named: Any
    ) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg.configure(store_addr, replica_id, rank, world_size, *more, **named)
            return
        self.abort(errored=False)
        self._pg = None
        self._pg = self._create_pg(create_store_client(store_addr, self._timeout), rank, world_size)

    def abort(self, errored: bool = True) -> None:
        if self._pg is not None:
            self._pg.abort()

    def shutdown(self) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg.shutdown()
        else:
            self._pg = None

    def errored(self) -> Exception | None:
        return self._pg.errored() if isinstance(self._pg, ProcessGroup) else None

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def size(self) -> int:
        return int(self.parent.size())

    def rank(self) -> int:
        return int(self.parent.rank())

    def getBackendName(self) -> str:
        return str(self.parent.getBackendName())


class ProcessGroupGloo(ProcessGroupWrapper):
    """Danaus's own collectives, over shared memory. Gloo itself is not used."""

    _direct = False

    def __init__(self, timeout: timedelta = _TIMEOUT, pg: ProcessGroup | None = None) -> None:
        super().__init__(timeout, pg)
        self._adopted = False

    def _adopt(self, group: _collective.Group) -> bool:
        self._pg = Collectives(group, self._timeout, self._direct)
        self._adopted = True
        return True

    def configure(self, *arguments: Any, **named: Any) -> None:
        if not self._adopted:
            super().configure(*arguments, **named)

    def _create_pg(self, store: Store, rank: int, world_size: int) -> Collectives:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not one of {world_size}")
        collectives = Collectives(_collective.Group(), self._timeout, self._direct)
        group = collectives.group
        store.set(str(rank), group.address)
        group.configure(1, [store.get(str(member)).decode() for member in range(world_size)])
        group.barrier(inline=True).wait()
        return collectives

    def shutdown(self) -> None:
        super().shutdown()
        self._adopted = False

    def getBackendName(self) -> str:
        return "torchft-gloo"


class ProcessGroupBabyGloo(ProcessGroupGloo):
    """Needs no child process, since Danaus's collectives can always be aborted."""

    def __init__(self, timeout: float | timedelta = 60.0) -> None:
        super().__init__(_duration(timeout))

    def getBackendName(self) -> str:
        return "torchft-baby-gloo"


class ProcessGroupNCCL(ProcessGroupGloo):
    """NCCL, or RCCL on ROCm, for tensors on GPUs. The rest go as in `ProcessGroupGloo`, as does all
    that the library cannot serve."""

    _direct = True

    def __init__(self, timeout: timedelta = _TIMEOUT) -> None:
        super().__init__(timeout)
        self._aborted: Exception | None = None

    def configure(self, *arguments: Any, **named: Any) -> None:
        super().configure(*arguments, **named)
        self._aborted = None

    def abort(self, errored: bool = True) -> None:
        self._aborted = AbortedError("the process group was aborted")
        super().abort(errored)

    def errored(self) -> Exception | None:
        return self._aborted

    def getBackendName(self) -> str:
        return "torchft-nccl"


class ProcessGroupBabyNCCL(ProcessGroupNCCL):
    """Has no child process: an abort that hangs ends this one, by a deadline."""

    def __init__(self, timeout: float | timedelta = 60.0) -> None:
        super().__init__(_duration(timeout))

    def getBackendName(self) -> str:
        return "torchft-baby-nccl"


class _NotOffered(ProcessGroup):
    def __init__(self, timeout: float | timedelta = _TIMEOUT) -> None:
        raise NotImplementedError(
            f"Danaus does not offer {type(self).__name__}: use ProcessGroupGloo, "
            "which takes device tensors through host memory"
        )


class ProcessGroupXCCL(_NotOffered):
    """Not offered."""


class ProcessGroupBabyXCCL(_NotOffered):
    """Not offered."""


def _flatten(tensors: Any) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return [tensor for item in tensors for tensor in _flatten(item)]


class ProcessGroupDummy(ProcessGroup):
    """A group of one, whose collectives copy their input to their output."""

    def __init__(self, rank: int, world: int) -> None:
        if (rank, world) != (0, 1):
            raise AssertionError(f"a dummy group is rank 0 of 1, not {rank} of {world}")
        super().__init__()
        self.configure_count = 0

    def _run(self, collective: str, *arguments: Any) -> dist.Work:
        if collective.startswith(("allgather", "alltoall", "reduce_scatter")):
            for output, given in zip(_flatten(arguments[0]), _flatten(arguments[1]), strict=True):
                output.detach().copy_(given.reshape(output.shape))
        return Work(None if collective == "barrier" else arguments[0])

    def _adopt(self, group: _collective.Group) -> bool:
        return True

    def configure(self, *arguments: Any, **named: Any) -> None:
        self.configure_count += 1

    def set_timeout(self, timeout: timedelta) -> None:
        """Nothing here ever waits."""

    def getBackendName(self) -> str:
        return "torchft-dummy"


class ErrorSwallowingProcessGroupWrapper(ProcessGroupWrapper):
    """After a failure, all-reduces do nothing until the next `configure`. Check `error`."""

    def __init__(self, pg: ProcessGroup) -> None:
        super().__init__(pg=pg)
        self._error: Exception | None = None

    def configure(self, *arguments: Any, **named: Any) -> None:
        self._error = None
        super().configure(*arguments, **named)

    def report_error(self, e: Exception) -> None:
        self._error = e

    def error(self) -> Exception | None:
        return self._error

    def errored(self) -> Exception | None:
        return self._error or super().errored()

    def _swallow(self, call: Callable[[], Any]) -> Any:
        try:
            return None if self._error else call()
        except Exception as error:
            self.report_error(error)
            return None

    def _run(self, collective: str, *arguments: Any) -> dist.Work:
        run = super()._run
        if "allreduce" not in collective:
            return run(collective, *arguments)
        work = self._swallow(lambda: run(collective, *arguments))
        if work is None:
            return Work(arguments[0])
        return Work(
            arguments[0],
            lambda: self._swallow(work.wait),
            lambda: self._swallow(work.is_completed) is not False,
        )


class FakeProcessGroupWrapper(ProcessGroupWrapper):
    """For tests: makes the next all-reduce fail here, after it has reached the other members."""

    def __init__(self, pg: ProcessGroup) -> None:
        super().__init__(pg=pg)
        self._future_error: Exception | None = None

    def configure(self, *arguments: Any, **named: Any) -> None:
        self._future_error = None
        super().configure(*arguments, **named)

    def report_future_error(self, e: Exception) -> None:
        self._future_error = e

    def _run(self, collective: str, *arguments: Any) -> dist.Work:
        work, error = super()._run(collective, *arguments), self._future_error
        if error is None or "allreduce" not in collective:
            return work
        self._future_error = None

        def fail() -> NoReturn:
            work.wait()
            raise error

        return Work(arguments[0], fail, work.is_completed)


class ManagedProcessGroup(ProcessGroupWrapper):
    """Sends all-reduces through a Manager, for FSDP2's hook. The rest go to its process group."""

    def __init__(self, manager: "Manager") -> None:
        super().__init__(pg=manager._pg)
        self._manager = manager

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> dist.Work:
        if len(tensors) != 1:
            raise AssertionError(f"a managed all-reduce takes one tensor, not {len(tensors)}")
        return self._manager.allreduce(tensors[0], reduce_op=reduce_op_of(opts))

    def size(self) -> int:
        return self._manager.num_participants()

    def shutdown(self) -> None:
        """The inner group is the Manager's to shut down."""
