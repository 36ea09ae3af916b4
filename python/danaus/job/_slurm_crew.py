"""Workers that Slurm starts together: in a batch job of their own, or as a step of ours."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from danaus.job import _slurm_commands as slurm
from danaus.job._addresses import worker_command
from danaus.job._detached import Detached
from danaus.job._key import Key, environment_without_key, write_private
from danaus.job._waiting import JobError, Pending, last_lines

# Reasons for waiting that no other job's end will remove.
_HOPELESS = re.compile(
    r"Partition(Config|TimeLimit)|BadConstraints|Invalid(Account|QOS)|AccountNotAllowed"
    r"|DependencyNeverSatisfied|QOSNotAllowed|(QOS|Assoc)(Max\w+Per(Job|Node)|Min)\w*"
    r"|launch.failed.requeued.held"
)
# One worker a node, which has all that the job has there, and outlives the other nodes' workers.
_SRUN = (
    "srun",
    "--ntasks-per-node=1",
    "--overlap",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
)
_SURVIVING = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0")
_TAIL_BYTES = 4096


@dataclass(frozen=True)
class Post:
    """A private folder on a shared file system, where workers find the key and leave addresses."""

    folder: Path
    python: str
    port: int
    bind: str | None = None

    def open(self, key: Key) -> None:
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(0o700)
            write_private(self.folder / "key", key.content)
        except OSError as error:
            raise JobError(f"cannot make {self.folder}: {error.strerror}") from None

    def close(self) -> None:
        """A worker that starts after this finds no key, and ends."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def srun(self, crew: str, size: int, *options: str) -> list[str]:
        worker = worker_command(
            self.python,
            port=self.port,
            bind=self.bind,
            key_file=self.folder / "key",
            announce=self.folder / crew,
        )
        return [*_SRUN, *_SURVIVING, f"--nodes={size}", f"--ntasks={size}", *options, "--", *worker]

    def addresses(self, crew: str, size: int) -> list[str] | None:
        names = [f"{crew}.{rank}" for rank in range(size)]
        with suppress(FileNotFoundError):
            # Listing the folder makes NFS look again, where it would remember a missing file.
            if set(names) <= set(os.listdir(self.folder)):
                return [(self.folder / name).read_text() for name in names]
        return None


@dataclass
class Crew:
    post: Post
    name: str
    size: int
    logs: Path
    job: str = ""
    # Only as a step of an enclosing job.
    srun: Detached | None = None
    nodes: Sequence[str] = ()

    @property
    def _job(self) -> str:
        """A batch script's copy of its crew was made before the job had an id."""
        return self.job or os.environ["SLURM_JOB_ID"]

    @property
    def _log(self) -> Path:
        return self.logs / (f"{self.name}.out" if self.srun else f"slurm-{self._job}.out")

    def submit(
        self,
        options: Sequence[slurm.Option],
        env: Mapping[str, str],
        client_script: str | None = None,
    ) -> None:
        output = os.path.join(slurm.file_pattern(str(self.logs)), "slurm-%j.out")
        defaults = [("--no-kill", None), ("--no-requeue", None), ("--output", output)]
        # The script gets a preemption's SIGTERM too, and must not end the job before its workers.
        body = f"trap '' TERM USR1\n{shlex.join(self.post.srun(self.name, self.size))}"
        if client_script is not None:
            body += f" &\n{shlex.join([self.post.python, '--', client_script])}"
        self.job = slurm.submit([*defaults, *options, ("--nodes", self.size)], body, env)

    def join(self, job: str, nodes: Sequence[str]) -> None:
        where = [f"--jobid={job}", f"--nodelist={','.join(nodes)}", f"--job-name={self.name}"]
        with (self.logs / f"{self.name}.out").open("ab") as log:
            command = self.post.srun(self.name, self.size, *where)
            self.srun = Detached.start(command, environment_without_key(), log.fileno())
        self.job, self.nodes = job, nodes

    def _last_words(self) -> str:
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                lines = log.read().decode(errors="replace").splitlines()
        except OSError:
            return f"; it wrote no {self._log}. Do all nodes see that folder?"
        lines = [line for line in lines if "lacks support for cpu binding" not in line]
        # srun goes on to say of each task that it ended.
        lines = [line for line in lines if "Exited with exit code" not in line] or lines
        said = last_lines("\n".join(line for line in lines if not line.startswith("tcp://")))
        return f": {said} ({self._log})" if said else ""

    def _check(self, status: slurm.Status) -> None:
        subject = f"Slurm job {self._job}"
        if status.has_ended:
            reason = "" if status.reason == "None" else f", {status.reason}"
            raise JobError(f"{subject} is over ({status.state}{reason}){self._last_words()}")
        if status.state == "PENDING" and _HOPELESS.fullmatch(status.reason):
            raise JobError(f"{subject} will not start: {status.reason}")
        if self.srun and self.srun.is_here and not self.srun.is_alive():
            raise JobError(f"the workers' step in {subject} has ended{self._last_words()}")
        if status.state == "RUNNING" and not self.srun:
            self.nodes = slurm.node_names(status.nodes)
            if len(self.nodes) != self.size:
                raise JobError(f"{subject} has {len(self.nodes)} nodes, and needs {self.size}")

    def look(self) -> list[str] | Pending:
        """The workers' addresses. Raises JobError if they will not come."""
        try:
            status = slurm.status(self._job)
        except JobError as error:
            return Pending(str(error))  # A busy controller times out now and then.
        self._check(status)
        if status.state != "RUNNING":
            return Pending(f"Slurm job {self._job} is {status.state} ({status.reason})")
        if addresses := self.post.addresses(self.name, self.size):
            return addresses
        # Where only some workers fail, the job runs on.
        if self.size > 1 and self._log.exists() and "cannot run:" in (words := self._last_words()):
            raise JobError(f"a worker of Slurm job {self._job} failed{words}")
        return Pending(f"the workers of Slurm job {self._job} are starting (see {self._log})")

    def is_whole(self) -> bool:
        """Whether it is queued or running, with all its nodes."""
        status = slurm.status(self._job)
        try:
            self._check(status)
        except JobError:
            return False
        return not self.srun or self.srun.is_here or bool(slurm.steps(self._job, self.name))

    def cancel(self) -> None:
        if self.srun:
            self.srun.kill()
            slurm.cancel(*slurm.steps(self._job, self.name))
        else:
            slurm.cancel(self._job)

    def is_gone(self) -> bool:
        """Whether its nodes have ended its processes, which frees their ports."""
        if self.srun:
            return not slurm.steps(self._job, self.name)
        return slurm.status(self._job).state not in ("RUNNING", "COMPLETING")
