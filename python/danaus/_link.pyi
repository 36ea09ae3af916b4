"""Where this process stands in the network, and the job's key.

Addresses are `host:port` or `[host]:port`, perhaps after `tcp://`.
"""

def interface(facing: str | None = None, /) -> str | None:
    """The IP address where this process listens for other hosts, or None if it uses one host.

    That is what `DANAUS_INTERFACE` names. Failing that, the first call with a `facing` address
    chooses the interface that leads there.
    """

def join(lighthouse: str, /) -> str | None:
    """As `interface(lighthouse)`, unless that address is plainly for one host alone.

    Call it before making a collective group or a heal outlet.
    """

def interface_name(ip: str, /) -> str:
    """The name of the interface that has this IP address."""

def guess_interface() -> str:
    """As `interface()`, else the IP address of the first interface that is up."""

def is_loopback(address: str, /) -> bool: ...
def host_id() -> int:
    """Equal for processes that can share memory."""

def key_file() -> str:
    """The path of the job's key, which is made if it is missing."""

def trust_everyone() -> None:
    """From now on, this process asks no peer for the key.

    `DANAUS_TRUST_ALL_CONNECTIONS=1` does the same for the processes that inherit it.
    """

def trusts_everyone() -> bool: ...
def traffic() -> tuple[int, int]:
    """The bytes that this process has sent and received over TCP."""

def memory_file(name: str, /) -> int:
    """As `os.memfd_create`, which Pythons built for an old C library lack, such as conda's."""
