"""A job on Slurm."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from danaus.job import _checks
from danaus.job import _slurm_commands as slurm
from danaus.job._addresses import attach_meshes, route_through
from danaus.job._key import Key, environment_without_key
from danaus.job._slurm_crew import Crew, Post
from danaus.job._source import unique_name
from danaus.job._trait import JobState, JobTrait, StrPath
from danaus.job._waiting import JobError, Patience, settles

_END_SECONDS = 5


@dataclass(frozen=True)
class _Request:
    """What must be equal for one job to stand in for another."""

    meshes: tuple[tuple[str, int], ...]
    python: str
    port: int
    bind: str | None
    options: tuple[slurm.Option, ...]


class SlurmJob(JobTrait):
    """One batch job with a worker on each node, or a step of the job that this process is in.

    `log_dir`, by default the current directory, must be on a file system that the nodes share:
    the key and the workers' addresses pass through it. `monarch_port=0` picks free ports.
    """

    def __init__(
        self,
        meshes: Mapping[str, int],
        python_exe: str = "python",
        slurm_args: Sequence[str] = (),
        monarch_port: int = 22222,
        job_name: str = "monarch_job",
        ntasks_per_node: int = 1,
        time_limit: str | None = None,
        partition: str | None = None,
        log_dir: StrPath | None = None,
        exclusive: bool = True,
        gpus_per_node: int | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        out_of_cluster: bool = False,
        attach_to: str | None = None,
        bind_to: str | None = None,
    ) -> None:
        super().__init__()
        named = {
            "--job-name": job_name,
            "--ntasks-per-node": _checks.count("ntasks_per_node", ntasks_per_node),
            "--time": time_limit,
            "--partition": partition,
            "--gpus-per-node": gpus_per_node,
            "--cpus-per-task": cpus_per_task,
            "--mem": mem,
            "--account": account,
            "--qos": qos,
        }
        options: list[slurm.Option] = [item for item in named.items() if item[1] is not None]
        options += [("--exclusive", None)] * bool(exclusive) + slurm.parse_arguments(slurm_args)
        self._logs = Path(os.path.abspath(log_dir or "."))
        for option in [*options, ("--output", slurm.file_pattern(str(self._logs)))]:
            slurm.directive(*option)
        sizes = tuple(_checks.mesh_sizes(meshes).items())
        port = _checks.port(monarch_port)
        bind = None if bind_to is None else str(ipaddress.ip_address(bind_to))
        self._request = _Request(sizes, os.fspath(python_exe), port, bind, tuple(options))
        self._timeout = _checks.timeout(job_start_timeout)
        self._out_of_cluster = out_of_cluster
        self._attach_to = attach_to
        self._crew: Crew | None = None
        self._key: Key | None = None

    def add_mesh(self, name: str, num_nodes: int) -> None:
        if self.active:
            raise RuntimeError("cannot add a mesh to a job that is active")
        sizes = _checks.mesh_sizes(dict(self._request.meshes) | {name: num_nodes})
        self._request = replace(self._request, meshes=tuple(sizes.items()))

    def _create(self, client_script: str | None) -> None:
        request, name = self._request, unique_name("danaus")
        if not (size := sum(count for _, count in request.meshes)):
            raise ValueError("the job has no mesh")
        inside = slurm.enclosing() if client_script is None else None
        post = Post(self._logs / f".{name}", request.python, request.port, request.bind)
        self._key, self._crew = Key.of_program(), Crew(post, name, size, self._logs)
        post.open(self._key)
        try:
            if inside and len(inside.nodes) >= size:
                self._crew.join(inside.job, inside.nodes[:size])
            elif client_script is None:
                self._crew.submit(request.options, environment_without_key())
            else:
                env = self._batch_environment(post.folder / "job.pkl")
                self._crew.submit(request.options, env, os.path.abspath(client_script))
        except BaseException:
            post.close()
            raise

    def _state(self) -> JobState:
        assert self._crew is not None and self._key is not None
        try:
            addresses = Patience(self._timeout).until(self._crew.look)
            if self._attach_to or self._out_of_cluster:
                route_through(self._attach_to or addresses[0], self._key)
            return JobState(attach_meshes(dict(self._request.meshes), addresses, self._key))
        except BaseException:
            self._abandon()
            raise

    def can_run(self, spec: JobTrait) -> bool:
        return (
            isinstance(spec, SlurmJob)
            and spec._request == self._request
            and self.active
            and self._crew is not None
            and self._crew.is_whole()
        )

    def _kill(self) -> None:
        assert self._crew is not None
        # First, since a batch script that kills its own job gets no further.
        self._crew.post.close()
        try:
            self._crew.cancel()
        except JobError as error:
            raise JobError(f"cannot cancel Slurm job {self._crew.job}: {error}") from None
        settles(self._crew.is_gone, _END_SECONDS)
