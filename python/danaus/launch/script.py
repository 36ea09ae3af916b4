"""A script as the work of a run, in the surroundings that torchrun would give it."""

import dataclasses
import logging
import os
import runpy
import socket
import sys
from importlib.util import find_spec

from danaus import _gpu
from danaus._gpu import masks
from danaus.actor import run_on_main_thread
from danaus.replicas import Seat
from danaus.replicas.job import Report


class ExitError(Exception):
    """The script exited with a status other than 0."""


class _HealReporter(logging.Handler):
    def __init__(self, replica: int, report: Report) -> None:
        super().__init__()
        self._replica, self._report = replica, report

    def emit(self, record: logging.LogRecord) -> None:
        heal = dataclasses.asdict(vars(record)["heal"])
        self._report({"t": record.created, "event": "heal", "replica": self._replica, **heal})


class Script:
    def __init__(self, command: list[str], run_id: str, seat: Seat, report: Report) -> None:
        self._command = command
        os.environ.update({name: str(value) for name, value in _variables(seat, run_id).items()})
        if _gpu.platform() != "cpu":
            # The script finds its GPU by LOCAL_RANK.
            first = seat.host_index - seat.local_rank
            os.environ.update(masks.narrowed(first, seat.local_ranks) | _gpu.network())
        self._store = _serve_store(seat)
        heals = logging.getLogger("danaus.ft.heals")
        heals.setLevel(logging.INFO)
        heals.addHandler(_HealReporter(seat.replica, report))

    def run(self) -> None:
        # Only the main thread may set signal handlers.
        run_on_main_thread(self._execute)

    def _execute(self) -> None:
        try:
            if self._command[0] == "-m":
                sys.argv = self._command[1:]
                sys.path.insert(0, os.getcwd())
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                sys.argv = list(self._command)
                sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise ExitError(f"the script called exit({ending.code!r})") from ending


def _variables(seat: Seat, run_id: str) -> dict[str, object]:
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), seat.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), seat.ranks),
        "LOCAL_RANK": seat.local_rank,
        "LOCAL_WORLD_SIZE": seat.local_ranks,
        "GROUP_RANK": seat.rank // seat.local_ranks,
        "GROUP_WORLD_SIZE": seat.hosts,
        "ROLE_NAME": "default",
        "MASTER_ADDR": seat.store_host,
        "MASTER_PORT": seat.store_port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": seat.incarnation - 1,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHFT_LIGHTHOUSE": f"http://{seat.lighthouse}",
        "REPLICA_GROUP_ID": seat.replica,
        "NUM_REPLICA_GROUPS": seat.replicas,
        "DANAUS_REPLICA": seat.replica,
        "DANAUS_INCARNATION": seat.incarnation,
    }


def _serve_store(seat: Seat) -> object:
    """Under torchrun the store listens before the script starts, and torchft relies on that."""
    if seat.store_fd is None:
        return None
    if find_spec("torch") is None:
        socket.close(seat.store_fd)
        return None
    from torch.distributed import TCPStore

    return TCPStore(
        seat.store_host,
        seat.store_port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=seat.store_fd,
    )
