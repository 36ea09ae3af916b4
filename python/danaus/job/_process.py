"""Hosts that are processes on this machine."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Mapping, Sequence

from danaus.job import _checks
from danaus.job._addresses import attach_meshes, worker_command
from danaus.job._detached import Detached
from danaus.job._key import environment_without_key
from danaus.job._source import Options, Source, Wish
from danaus.job._trait import JobState, JobTrait
from danaus.job._waiting import JobError, Patience, last_lines


def _address_from(output: int) -> str:
    said = ""
    with open(output, errors="replace", closefd=False) as lines:
        for line in lines:
            if line.startswith(("ipc://", "tcp://")):
                return line.strip()
            said += line
    raise JobError(f"a worker ended as it started: {last_lines(said) or 'it said nothing'}")


def _start_workers(
    launches: Sequence[tuple[list[str], dict[str, str]]], keep: int | None = None
) -> dict[str, Detached]:
    """Each by its address, once all listen."""
    workers, outputs = [], []
    try:
        for command, env in launches:
            output, written = os.pipe()
            outputs.append(output)
            try:
                workers.append(Detached.start(command, env, written, keep))
            finally:
                os.close(written)
        return dict(zip(map(_address_from, outputs), workers, strict=True))
    except BaseException:
        for worker in workers:
            worker.kill()
        raise
    finally:
        for output in outputs:
            os.close(output)


class ProcessJob(JobTrait):
    """Each host is a worker on this machine, on a Unix socket, with `env` added to ours."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._meshes = _checks.mesh_sizes(meshes)
        self._env = _checks.environment(env)
        self._workers: dict[str, Detached] = {}

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a ProcessJob has no batch mode: run the script, or use LocalJob")
        env = environment_without_key() | self._env
        places = [
            f"ipc://@danaus/job/{self.apply_id}/{n}" for n in range(sum(self._meshes.values()))
        ]
        self._workers = _start_workers(
            [(worker_command(sys.executable, listen=place, quiet=True), env) for place in places]
        )

    def _state(self) -> JobState:
        for worker in self._workers.values():
            if not worker.is_alive():
                raise JobError(f"the worker with pid {worker.pid} is gone: kill() the job first")
        return JobState(attach_meshes(self._meshes, list(self._workers), None))

    def can_run(self, spec: JobTrait) -> bool:
        return (
            isinstance(spec, ProcessJob)
            and (spec._meshes, spec._env) == (self._meshes, self._env)
            and self.active
            and all(worker.is_alive() for worker in self._workers.values())
        )

    def _kill(self) -> None:
        for worker in self._workers.values():
            worker.kill()


class ProcessSource(Source):
    """Workers on loopback that take each other for other hosts, to rehearse a run on a cluster."""

    needs_guardian = False

    def __init__(self, wish: Wish, options: Options) -> None:
        options.finish()
        self._wish = wish
        self._workers: dict[int, Detached] = {}
        self._lifeline: tuple[int, ...] = ()

    def _start(self, places: Sequence[int]) -> list[str]:
        command = worker_command(
            sys.executable, key_file=self._wish.key.file(), quiet=True, lifeline=3
        )
        env = os.environ | {"DANAUS_INTERFACE": "127.0.0.1"}
        launches = [(command, env | {"DANAUS_HOST_ID": secrets.token_hex(8)}) for _ in places]
        started = _start_workers(launches, self._lifeline[0])
        self._workers.update(zip(places, started.values(), strict=True))
        return list(started)

    def start(self, patience: Patience) -> list[str]:
        self._lifeline = os.pipe()
        return self._start(range(self._wish.hosts))

    def replace(self, place: int, patience: Patience) -> str:
        self._workers[place].kill()
        return self._start([place])[0]

    def release(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        for end in self._lifeline:
            os.close(end)
