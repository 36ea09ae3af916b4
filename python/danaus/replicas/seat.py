from dataclasses import dataclass


@dataclass(frozen=True)
class Seat:
    """Where one process sits in a run."""

    replica: int
    replicas: int
    incarnation: int
    """Counts this replica's starts, from 1."""
    rank: int
    ranks: int
    lighthouse: str
    store_port: int
    """A loopback port where this incarnation's TCPStore is to be found, once rank 0 serves it."""
    store_fd: int | None
    """In rank 0, a socket that already listens on `store_port`, for `master_listen_fd`."""
    checkpoint: str | None
    """The checkpoint to load if no live replica holds the state."""
