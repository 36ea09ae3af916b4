from dataclasses import dataclass


@dataclass(frozen=True)
class Seat:
    """Where one process sits in a run."""

    replica: int
    replicas: int
    incarnation: int
    """Counts this replica's starts, from 1."""
    ranks: int
    lighthouse: str
    rank: int = 0
    store_port: int = 0
    """A loopback port where this incarnation's TCPStore is to be found, once rank 0 serves it."""
    store_fd: int | None = None
    """In rank 0, a socket that already listens on `store_port`, for `master_listen_fd`."""
