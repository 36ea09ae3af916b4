"""Hosts from SkyPilot, through its SDK, which is imported on first use."""

from __future__ import annotations

import copy
import io
import itertools
import os
import re
import shlex
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from danaus.job import _checks
from danaus.job._addresses import attach_meshes, knock, tcp_address, worker_command
from danaus.job._key import Key, write_private
from danaus.job._source import Options, Source, Wish, unique_name
from danaus.job._trait import JobState, JobTrait, StrPath
from danaus.job._waiting import JobError, Patience, Pending, last_lines

_WORKER_SECONDS = 300
_OWN_IP = 'export DANAUS_HOST_IP=$(sed -n "$((SKYPILOT_NODE_RANK + 1))p" <<<"$SKYPILOT_NODE_IPS")'


def _sky() -> Any:
    try:
        import sky
    except ModuleNotFoundError as error:
        text = "SkyPilot needs its SDK: pip install 'danaus[skypilot]'"
        raise ModuleNotFoundError(text, name=error.name) from None
    return sky


def _uncoloured(text: object) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", str(text))


@contextmanager
def _failing_to(what: str) -> Iterator[None]:
    """The SDK's errors have no common class."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        reason = " ".join(_uncoloured(error).split()) or type(error).__name__
        raise JobError(f"SkyPilot could not {what}: {reason}") from error


def _in_background(work: Callable[[], Any]) -> futures.Future[Any]:
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="danaus-skypilot", daemon=True).start()
    return future


@dataclass(frozen=True)
class _Plan:
    """`task` is what a task's YAML file holds, without `run` and `num_nodes`."""

    task: dict[str, Any]
    python: str
    port: int
    needs: Path | None = None
    launch_options: dict[str, Any] = field(default_factory=dict)

    def build(self, name: str, size: int, key_file: str) -> Any:
        there = f"~/.danaus/{name}.key"
        worker = worker_command(
            self.python, port=self.port, bind="any", key_file=there, needs=self.needs
        )
        config = self.task | {
            "name": name,
            "num_nodes": size,
            # SkyPilot ends all the nodes' commands when one of them fails.
            "run": f"{_OWN_IP}\n{shlex.join(worker)} || true\n",
            "file_mounts": (self.task.get("file_mounts") or {}) | {there: key_file},
        }
        return _sky().Task.from_yaml_config(copy.deepcopy(config))


@dataclass
class _Cluster:
    name: str
    size: int
    job: int | None = None
    addresses: list[str] = field(default_factory=list)

    def launch(self, plan: _Plan, key: Key, patience: Patience) -> None:
        sky = _sky()
        with _failing_to(f"launch {self.name}"), tempfile.TemporaryDirectory() as folder:
            write_private(file := Path(folder, "key"), key.content)
            task = plan.build(self.name, self.size, str(file))
            request = sky.launch(task, cluster_name=self.name, **plan.launch_options)
            done = _in_background(lambda: sky.get(request))
            pending = Pending(f"SkyPilot is launching {self.name} (sky api logs {request})")
            try:
                self.job, handle = patience.until(lambda: done.result() if done.done() else pending)
            finally:
                if not done.done():
                    with suppress(Exception):  # Taking the cluster down follows in any case.
                        sky.get(sky.api_cancel(request, silent=True))
            ips = [internal for internal, _ in handle.stable_internal_external_ips]
        if len(ips) != self.size:
            raise JobError(f"the cluster {self.name} has {len(ips)} nodes, and needs {self.size}")
        self.addresses = [tcp_address(ip, plan.port) for ip in ips]

    def _job_status(self) -> Any:
        sky = _sky()
        return sky.get(sky.job_status(self.name, [self.job]))[self.job]

    def look(self) -> list[str] | Pending:
        if not (pending := next(filter(None, map(knock, self.addresses)), None)):
            return self.addresses
        with _failing_to(f"find the workers on {self.name}"):
            status = self._job_status()
            if status is None or status.is_terminal():
                _sky().tail_logs(self.name, self.job, False, 20, output := io.StringIO())
                said = last_lines(_uncoloured(output.getvalue()), 5)
                raise JobError(f"the workers on {self.name} have ended: {said}")
        return pending

    def is_up(self) -> bool:
        sky = _sky()
        with _failing_to(f"look at {self.name}"):
            records = sky.get(sky.status([self.name], refresh=sky.StatusRefreshMode.FORCE))
            if not records or records[0]["status"] != sky.ClusterStatus.UP:
                return False
            status = self._job_status()
            return status is not None and not status.is_terminal()


def _take_down(*names: str) -> None:
    sky = _sky()
    with _failing_to(f"take down {', '.join(names)}"):
        for request in [sky.down(name) for name in names]:
            with suppress(sky.exceptions.ClusterDoesNotExist):
                sky.get(request)


class SkyPilotJob(JobTrait):
    """One cluster with a worker on each node. The client must reach their internal addresses.

    `resources` is a `sky.Resources`. The image or `setup_commands` must give `python_exe` Danaus.
    """

    def __init__(
        self,
        meshes: Mapping[str, int],
        resources: Any = None,
        cluster_name: str | None = None,
        monarch_port: int = 22222,
        idle_minutes_to_autostop: int | None = None,
        down_on_autostop: bool = True,
        python_exe: str = "python",
        setup_commands: str | None = None,
        workdir: StrPath | None = None,
        file_mounts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        _sky()
        self._meshes = _checks.mesh_sizes(meshes)
        if not self._meshes:
            raise ValueError("the job has no mesh")
        if cluster_name is not None and not re.fullmatch(
            r"[a-zA-Z][\w.-]*", cluster_name, re.ASCII
        ):
            raise ValueError(f"{cluster_name!r} cannot name a cluster")
        task = {
            "resources": resources and resources.to_yaml_config(),
            "setup": setup_commands,
            "workdir": workdir and os.path.abspath(os.path.expanduser(workdir)),
            "file_mounts": file_mounts and dict(file_mounts),
        }
        options = {"idle_minutes_to_autostop": idle_minutes_to_autostop, "down": down_on_autostop}
        given = {name: value for name, value in task.items() if value}
        self._plan = _Plan(given, python_exe, _checks.fixed_port(monarch_port), None, options)
        self._cluster_name = cluster_name
        self._cluster: _Cluster | None = None
        self._key: Key | None = None

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a SkyPilotJob has no batch mode")
        name = self._cluster_name or unique_name("danaus")
        self._cluster, self._key = _Cluster(name, sum(self._meshes.values())), Key.of_program()
        try:
            self._cluster.launch(self._plan, self._key, Patience())
        except BaseException:
            self._abandon()
            raise

    def _state(self) -> JobState:
        assert self._cluster is not None
        try:
            addresses = Patience(_WORKER_SECONDS).until(self._cluster.look)
            return JobState(attach_meshes(self._meshes, addresses, self._key))
        except BaseException:
            self._abandon()
            raise

    def can_run(self, spec: JobTrait) -> bool:
        return (
            isinstance(spec, SkyPilotJob)
            and list(spec._meshes.items()) == list(self._meshes.items())
            and (spec._plan, spec._cluster_name) == (self._plan, self._cluster_name)
            and self.active
            and self._cluster is not None
            and self._cluster.is_up()
        )

    def _kill(self) -> None:
        assert self._cluster is not None
        _take_down(self._cluster.name)


class SkyPilotSource(Source):
    """Each host is a cluster of its own, since SkyPilot cannot replace one node of several."""

    def __init__(self, wish: Wish, options: Options) -> None:
        file, python, accelerator = map(options.text, ("task", "python", "accelerator"))
        port = options.port(22222)
        options.finish()
        sky = _sky()
        if file is None:
            raise ValueError("skypilot needs the option task=FILE, with resources and setup")
        with _failing_to(f"read {file}"):
            given = sky.Task.from_yaml(file)
            if accelerator:
                given.set_resources_override({"accelerators": {accelerator: wish.gpus or 1}})
            task = given.to_yaml_config()
        if wish.gpus and not all(each.accelerators for each in given.resources):
            raise ValueError("skypilot needs the kind of GPU: give the option accelerator=NAME")
        self._wish = wish
        # A cluster whose worker has ended goes by itself, even if the guardian cannot act.
        self._plan = _Plan(task, python or "python", port, wish.shared, {"down": True})
        self._numbers = itertools.count()
        self._serving: dict[int, _Cluster] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_wish": self._wish}

    def _hire(self, place: int, patience: Patience) -> str:
        cluster = _Cluster(f"{self._wish.name}-{next(self._numbers)}", 1)
        try:
            cluster.launch(self._plan, self._wish.key, patience)
            (address,) = Patience(_WORKER_SECONDS, patience.cancelled).until(cluster.look)
        except JobError:
            with suppress(JobError):  # `release` tries again.
                _take_down(cluster.name)
            raise
        self._serving[place] = cluster
        return address

    def start(self, patience: Patience) -> list[str]:
        hires = [_in_background(partial(self._hire, n, patience)) for n in range(self._wish.hosts)]
        try:
            for hire in futures.as_completed(hires):
                hire.result()
        except BaseException:
            patience.cancelled.set()
            futures.wait(hires)
            raise
        return [hire.result() for hire in hires]

    def replace(self, place: int, patience: Patience) -> str:
        _take_down(self._serving[place].name)
        return self._hire(place, patience)

    def release(self) -> None:
        sky = _sky()
        with _failing_to("list its clusters"):
            names = [record["name"] for record in sky.get(sky.status())]
        _take_down(*(name for name in names if name.startswith(self._wish.name)))
