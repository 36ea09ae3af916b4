"""A job whose every mesh is this host."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from danaus.actor import this_host
from danaus.job._detached import Detached
from danaus.job._trait import DEFAULT_JOB_PATH, JobState, JobTrait


class LocalJob(JobTrait):
    """Each of the names in `hosts` is `this_host()`."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        super().__init__()
        if isinstance(hosts, str) or not all(isinstance(name, str) for name in hosts):
            raise TypeError(f"hosts is a sequence of names, such as ['trainers'], not {hosts!r}")
        self._names = tuple(hosts)
        self._script: Detached | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def process(self) -> subprocess.Popen[bytes]:
        """The script that `apply` started. Its output is in `.monarch/logs/APPLY_ID`."""
        if self._process is None:
            raise ValueError("this process has given the job no client_script")
        return self._process

    def _create(self, client_script: str | None) -> None:
        self._script = self._process = None
        if client_script is None:
            return
        folder = Path(DEFAULT_JOB_PATH).absolute().with_name("logs") / str(self.apply_id)
        env = self._batch_environment(folder / "job.pkl")
        with (folder / "stdout.log").open("wb") as out, (folder / "stderr.log").open("wb") as err:
            self._process = subprocess.Popen(
                [sys.executable, "--", client_script],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self._script = Detached.of(self._process.pid)

    def _state(self) -> JobState:
        return JobState({name: this_host() for name in self._names})

    def can_run(self, spec: JobTrait) -> bool:
        return False

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        elif self._script:
            self._script.kill()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_process": None}
