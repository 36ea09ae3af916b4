"""Collectives among processes that come and go. No call holds the GIL while it waits."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, final

# A contiguous tensor (not a DTensor), or anything with the buffer protocol.
_Array: TypeAlias = Any
_Op: TypeAlias = Literal["sum", "avg", "product", "min", "max", "band", "bor", "bxor"]

MAX_MEMBERS: int
MAX_PARTS: int

@final
class Work:
    """An operation, which keeps its arrays alive until it is done.

    The properties are the same on all members, and mean something once `wait` has returned.
    """

    def wait(self) -> None:
        """Raises AbortedError (here, or a member gave up or regrouped), PeerError (a member is
        dead or out of reach), TimeoutError, ProtocolError (members disagree on the call) or
        ClosedError. Inputs are then intact, outputs are garbage, and the group fails until
        `configure`."""

    def done(self) -> bool: ...
    @property
    def weight(self) -> float:
        """The sum of the contributors' weights."""

    @property
    def contributors(self) -> tuple[int, ...]:
        """The members that gave an input."""

    @property
    def finite(self) -> bool:
        """Whether the whole of a floating-point sum is finite."""

    @property
    def nonfinite(self) -> tuple[int, ...]:
        """The members whose input is not finite. Empty when the sum merely overflowed."""

    @property
    def direct(self) -> bool:
        """Whether the data stayed on the GPUs. Then `finite` and `nonfinite` say nothing."""

    @property
    def detour(self) -> str:
        """Why it did not, although `direct` was asked for. Members may give different reasons."""

@final
class Group:
    """One process's end of a group. Make it after forking, and keep it across quorums.

    Members on one host share memory. A group reaches other hosts, over TCP, if `_link.interface()`
    is set when it is made.

    Operations run in order on the group's own thread. With `inline`, one that has nothing ahead of
    it runs on the calling thread, which saves two wake-ups; still call `wait`. Bad arguments raise
    at once; all other failures come from `Work.wait`.

    A collective may have all its arrays on a GPU, on all members. It follows what torch's current
    stream holds, which it does not hold up, and once it is done any stream may use its output. It
    goes through pinned buffers, with the same bits as on the host. With `direct` on all members,
    it goes through NCCL or RCCL where they can serve, and adds in their order.
    """

    timeout: float | None
    """Seconds for each operation submitted from now on, from when it starts to run."""

    def __init__(self, timeout: float | None = None) -> None: ...
    @property
    def address(self) -> str: ...
    @property
    def epoch(self) -> int:
        """The last one configured, or 0."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def bytes_sent(self) -> int: ...
    @property
    def bytes_received(self) -> int: ...
    @property
    def cut_off(self) -> tuple[int, ...]:
        """The members on other hosts that could not be reached when the present epoch failed."""

    def configure(self, epoch: int, addresses: Sequence[str]) -> None:
        """Aborts what is pending and takes a new membership, without waiting for any member.

        Epochs start above 0 and only rise. All members give the same addresses, their own among
        them, in the same order, which is the order of every sum.
        """

    def abort(self, before: int | None = None) -> None:
        """Aborts the present epoch, or all below `before`, even those yet to be configured."""

    def abort_hook(self) -> object:
        """`abort(before)` for a C thread: a capsule that keeps the group alive."""

    def close(self) -> None: ...
    def allreduce(
        self,
        input: _Array | None,
        output: _Array,
        *,
        op: _Op = "sum",
        scale: float = 1.0,
        weight: float = 1.0,
        inline: bool = False,
        direct: bool = False,
    ) -> Work:
        """Reduces the inputs into `output`, which may be `input`.

        "sum" is the sum of each member's `scale * input`; "avg" divides that by the sum of their
        `weight`. So summed gradients take `weight=tokens`, and mean gradients `scale=tokens` too.
        A member with no input adds nothing, not even its weight. No inputs at all give zeros.
        """

    def allreduce_tree(
        self,
        parts: Sequence[tuple[int, int, _Array]],
        output: _Array,
        leaves: int,
        *,
        op: Literal["sum", "avg"] = "sum",
        weight: float = 1.0,
        inline: bool = False,
    ) -> Work:
        """Adds partial sums along the fixed tree, giving the same bits however they are spread.

        A part is `(start, stop, sum of those leaves)`, for a subtree. Together the members' parts
        hold each of `range(leaves)` once.
        """

    def allreduce_quantized(
        self,
        input: _Array | None,
        output: _Array,
        *,
        residual: _Array | None = None,
        next_residual: _Array | None = None,
        op: Literal["sum", "avg"] = "sum",
        scale: float = 1.0,
        weight: float = 1.0,
        inline: bool = False,
    ) -> Work:
        """As `allreduce`, in 8 bits an element and one fp32 scale for each 256.

        `residual` is added to the input and left intact; what rounding loses is written to
        `next_residual`. Both are fp32. Swap the two when the step commits.
        """

    def reduce_scatter(
        self,
        inputs: Sequence[_Array],
        output: _Array,
        *,
        op: _Op = "sum",
        inline: bool = False,
        direct: bool = False,
    ) -> Work: ...
    def allgather(
        self,
        input: _Array,
        outputs: Sequence[_Array],
        *,
        inline: bool = False,
        direct: bool = False,
    ) -> Work: ...
    def alltoall(
        self,
        inputs: Sequence[_Array],
        outputs: Sequence[_Array],
        *,
        inline: bool = False,
        direct: bool = False,
    ) -> Work: ...
    def broadcast(
        self, array: _Array, root: int, *, inline: bool = False, direct: bool = False
    ) -> Work: ...
    def barrier(self, *, inline: bool = False) -> Work: ...
    def send(self, array: _Array, peer: int, *, tag: int = 0, inline: bool = False) -> Work:
        """Messages between two members are received in the order in which they were sent."""

    def recv(self, array: _Array, peer: int, *, tag: int = 0, inline: bool = False) -> Work: ...

def is_subtree(start: int, stop: int, leaves: int, /) -> bool:
    """Whether `range(start, stop)` is a subtree of the fixed tree over `leaves` leaves.

    Two neighbouring subtrees are to be added exactly when their union is one.
    """

def subtrees(held: Iterable[int], leaves: int, /) -> list[tuple[int, int]]:
    """The fewest whole subtrees that make up the leaves `held`, in order."""

def kernels() -> str:
    """The instruction set in use: avx512, avx2, neon or scalar."""
