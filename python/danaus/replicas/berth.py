"""A replica's room on one host, and the procs that are started there."""

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from danaus.actor import ProcMesh, SupervisionError, attach_to_workers, this_host
from danaus.replicas.job import Job
from danaus.replicas.porter import Porter
from danaus.replicas.worker import Worker


@dataclass(frozen=True)
class Berth:
    host: str
    """Its name, for people."""
    cores: int
    slot: int
    slots: int
    """How many berths share the machine."""
    address: str | None = None
    """Its worker's, or None on the controller's own host."""
    porter: Porter | None = None

    def send_signal(self, pid: int, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, SupervisionError):
            if self.porter is None:
                os.kill(pid, number)
            else:
                self.porter.send_signal.call_one(pid, number)


def local_berth(job: Job, replica: int) -> Berth:
    return Berth(socket.gethostname(), len(os.sched_getaffinity(0)), replica, job.replicas)


def spawn_trainers(job: Job, berths: Sequence[Berth], name: str, per_host: int) -> ProcMesh:
    workers = [berth.address for berth in berths if berth.address]
    hosts = attach_to_workers(workers=workers, key_file=job.key_file) if workers else this_host()
    threads = min(berth.cores // (berth.slots * job.procs) for berth in berths)
    return hosts.spawn_procs(
        {"ranks": per_host},
        name=name,
        preload=(Worker.__module__, *job.preload),
        env={"OMP_NUM_THREADS": str(max(1, threads)), **job.env},
        log_dir=job.out / "logs",
    )
