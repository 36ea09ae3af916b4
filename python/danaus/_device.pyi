"""GPUs, through whichever driver is there. Importing this loads none.

What is missing, and what the driver refuses, is an OSError with the reason. No call holds the GIL
while it waits.
"""

from typing import Literal, TypedDict, final

class Device(TypedDict):
    name: str
    pci: str
    memory: int

class Driver(TypedDict):
    platform: str
    library: str
    version: str
    devices: list[Device]

class CollectiveLibrary(TypedDict):
    name: str
    library: str
    version: str
    shrinks: bool

@final
class Pinned:
    """A buffer of host memory that any GPU can copy to and from at full speed."""

    def __init__(self, device: int, size: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def open() -> Driver:
    """Starts the driver, preferring a copy that is mapped. ValueError for a bad GPU_PLATFORM."""

def in_use() -> bool:
    """Whether this process has started a driver that has a device. Loads nothing."""

def collective_library(platform: str, /) -> CollectiveLibrary:
    """Loads NCCL or RCCL, which needs no device."""

def copy(to: int, source: int, size: int, /) -> None:
    """Copies between addresses of any kind. It follows no stream, and is over when it returns."""

def try_out(
    device: int, what: Literal["copy", "virtual", "share", "dmabuf", "collective"], /
) -> None:
    """Raises unless it works. It may hang, so call it in a process of its own."""
