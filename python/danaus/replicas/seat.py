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
    """Where this incarnation's TCPStore is to be found, once rank 0 serves it."""
    store_fd: int | None = None
    """In rank 0, a socket that already listens on `store_port`, for `master_listen_fd`."""
    store_host: str = "127.0.0.1"
    """Loopback, unless the replica spans hosts."""
    hosts: int = 1
    """How many hosts the replica spans. Each has the same number of its ranks."""
    host_index: int = 0
    """This process's place among the run's trainers on its host, which picks its GPU."""
    host_procs: int = 1
    """How many trainers that host has room for."""
    preemptible: bool = False
    """Its host may be taken away with a notice."""

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.hosts

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_ranks
