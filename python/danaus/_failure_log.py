"""Under `danaus run --dashboard`, each failure that an owner hears of goes to a file."""

import contextlib
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from danaus.actor import MeshFailure

VARIABLE = "DANAUS_FAILURE_LOG"


def record(failure: "MeshFailure") -> None:
    if not (path := os.environ.get(VARIABLE)):
        return
    import json

    event = {
        "t": time.time(),
        "event": "proc_failed",
        "role": "actor",
        "name": f"{failure.mesh_name}{failure.crashed_ranks}",
        "pid": failure.pid,
        "cause": failure.cause,
        "traceback": failure.traceback or failure.stderr_tail or None,
    }
    # One write, since many processes append.
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        file.write(f"{json.dumps(event)}\n".encode())
