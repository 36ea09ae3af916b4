"""One-sided transfers between processes. Memory crosses as addresses, host or GPU.

No call holds the GIL while it waits. Objects are of no use in the child of a fork.
"""

from typing import Any, TypeAlias, TypedDict, final

# The paths of a transfer, as bits.
DIRECT: int
SOCKET: int
VERBS: int
TCP: int

# The owner's address, the window, whether to write, and our memory's address and size.
# With a size of 0 it drops the window.
_Errand: TypeAlias = tuple[str, int, bool, int, int]

class _Nic(TypedDict):
    name: str
    link: str
    gigabits: int
    numa_node: int
    gid_index: int
    flaw: str | None

@final
class Windows:
    """The memory that this process lets others read and write."""

    def locate(self) -> str:
        """The owner's address. It gains a TCP port once the program spans hosts."""

    def expose(self, address: int, size: int, writable: bool, verbs: bool, /) -> int:
        """Gives the window's number. The caller keeps the memory alive until it is dropped."""

    def drop(self, window: int, /) -> None: ...
    def next_dropped(self) -> int | None:
        """Waits for a window that a peer has dropped. None once this is closed."""

    def close(self) -> None: ...

@final
class Batch:
    def wait(self, timeout: float, /) -> bool:
        """Whether it is finished."""

    def result(self) -> int:
        """The paths that it took. Raises its first failure."""

@final
class Courier:
    """Transfers in the background."""

    def submit(self, errands: list[_Errand], paths: int, timeout: float, memory: Any, /) -> Batch:
        """Keeps `memory` alive until the batch is finished."""

    def next_finished(self) -> Batch | None:
        """Gives each batch once, and None when closed. One thread must keep calling it."""

    def close(self) -> None: ...

def address_of(buffer: memoryview, /) -> int: ...
def on_device(address: int, /) -> bool: ...
def is_local(owner: str, /) -> bool:
    """Whether the owner at that address is on this host."""

def fabric() -> tuple[str | None, tuple[_Nic, ...]]:
    """Why no RDMA port can be used, if so, and the ports. The first call tries each."""
