"""Run in SkyPilot's environment. Tasks are the real SDK's, and so are the calls' signatures.

The stand-in below takes the place of SkyPilot's server and clouds, and runs each node's command
here, on a loopback address of its own.
"""

import inspect
import itertools
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import sky
import yaml

from danaus.job import JobError, SkyPilotJob, allocate, exec_command


class Clouds:
    def __init__(self):
        self.clusters, self.launches = {}, []
        self.refusal = None
        self.is_stalled = False
        self.stalled = threading.Event()
        self._numbers = itertools.count(2)
        for name in ("launch", "down", "status", "job_status", "tail_logs", "api_cancel"):
            setattr(sky, name, self._checked(getattr(sky, name), getattr(self, name)))
        sky.get = Future.result

    def _checked(self, real, ours):
        def call(*arguments, **options):
            bound = inspect.signature(real).bind(*arguments, **options)
            request = Future()
            try:
                result = ours(**bound.arguments)
            except (sky.exceptions.ClusterDoesNotExist, RuntimeError) as error:
                request.set_exception(error)
                return request
            if not isinstance(result, Future):
                request.set_result(result)
            return request

        return call

    def _start_node(self, task, ips, rank):
        home = Path(f"node-{ips[rank]}").absolute()
        (home / ".danaus").mkdir(parents=True)
        for there, here in task.file_mounts.items():
            shutil.copy(here, home / there.removeprefix("~/"))
        env = {"SKYPILOT_NODE_IPS": "\n".join(ips), "SKYPILOT_NODE_RANK": str(rank)}
        # The nodes share one network here, so each must keep to its own address.
        script = task.run.replace("--bind=any", "")
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                ["bash", "-c", script],
                env=os.environ | env | {"HOME": str(home)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return SimpleNamespace(process=process, log=home / "log")

    def launch(self, task, cluster_name, **options):
        # As the server gets it, and checks it against the schema.
        text = yaml.safe_dump(task.to_yaml_config())
        self.launches.append((task := sky.Task.from_yaml_str(text), options))
        # GPUs are checked against a catalogue that SkyPilot downloads.
        if not any(resources.accelerators for resources in task.resources):
            task.validate()
        assert not any(Path(key).read_text() in text for key in task.file_mounts.values())
        self.clusters[cluster_name] = []
        if self.refusal:
            raise sky.exceptions.ResourcesUnavailableError(self.refusal)
        if self.is_stalled:
            self.stalled.set()
            return Future()
        ips = [f"127.0.0.{next(self._numbers)}" for _ in range(task.num_nodes)]
        self.clusters[cluster_name] = [self._start_node(task, ips, n) for n in range(len(ips))]
        return 1, SimpleNamespace(stable_internal_external_ips=[(ip, None) for ip in ips])

    def api_cancel(self, request_ids, silent):
        request_ids.set_exception(RuntimeError("cancelled"))

    def down(self, cluster_name):
        if cluster_name not in self.clusters:
            raise sky.exceptions.ClusterDoesNotExist(cluster_name)
        for node in self.clusters.pop(cluster_name):
            if node.process.poll() is None:
                os.killpg(node.process.pid, 9)
                node.process.wait()

    def status(self, cluster_names=None, refresh=None):
        names = [name for name in self.clusters if name in (cluster_names or self.clusters)]
        return [{"name": name, "status": sky.ClusterStatus.UP} for name in names]

    def job_status(self, cluster_name, job_ids):
        runs = any(node.process.poll() is None for node in self.clusters[cluster_name])
        return {job_ids[0]: sky.JobStatus.RUNNING if runs else sky.JobStatus.SUCCEEDED}

    def tail_logs(self, cluster_name, job_id, follow, tail, output_stream):
        output_stream.write(self.clusters[cluster_name][0].log.read_text())


def error_of(action):
    try:
        action()
    except JobError as error:
        return str(error)
    raise AssertionError("it did not fail")


def check_job(clouds, python):
    def described():
        resources = sky.Resources(cpus="4+", accelerators="H100:8", use_spot=True)
        return SkyPilotJob(
            {"a": 1, "b": 2},
            resources,
            "mine",
            idle_minutes_to_autostop=5,
            python_exe=python,
            setup_commands="pip install .",
            workdir=".",
        )

    hosts = described().state().b
    exec_command(hosts, ["printenv", "DANAUS_INTERFACE"], output_dir="out").get()
    assert sorted(Path("out/stdout.txt").read_text().split()) == ["127.0.0.3", "127.0.0.4"]
    hosts.stop().get()
    (job := described()).state()
    ((task, options),) = clouds.launches
    (resources,) = task.resources
    assert (task.num_nodes, task.setup, task.workdir) == (3, "pip install .", os.getcwd())
    assert (resources.accelerators, resources.use_spot) == ({"H100": 8}, True)
    assert options == {"idle_minutes_to_autostop": 5, "down": True}
    job.kill()


def check_failures(clouds):
    assert "absent: command not found" in error_of(SkyPilotJob({"a": 1}, python_exe="absent").state)
    clouds.refusal = "\x1b[31mNo capacity\x1b[0m\nin any zone"
    refused = SkyPilotJob({"a": 1}, cluster_name="mine")
    assert error_of(refused.state) == "SkyPilot could not launch mine: No capacity in any zone"
    clouds.refusal = None


def check_allocation(clouds, python):
    Path("task.yaml").write_text("resources: {memory: 64+}\nsetup: pip install .\n")
    options = {"task": "task.yaml", "python": python, "accelerator": "L4"}
    with ThreadPoolExecutor() as threads:
        with allocate("skypilot", 2, gpus=4, options=options) as allocation:
            first, second = allocation.addresses
            assert allocation.replace(first) not in (first, second)
            assert len(clouds.clusters) == 2
            (resources,) = clouds.launches[-1][0].resources
            assert (resources.accelerators, resources.memory) == ({"L4": 4}, "64+")
            clouds.is_stalled = True
            stalled = threads.submit(allocation.replace, second)
            clouds.stalled.wait()
        assert error_of(stalled.result) == "the allocation has ended"


def main(python):
    clouds = Clouds()
    try:
        check_job(clouds, python)
        check_failures(clouds)
        assert not clouds.clusters
        check_allocation(clouds, python)
        assert not clouds.clusters
    finally:
        for name in list(clouds.clusters):
            clouds.down(name)


if __name__ == "__main__":
    main(sys.argv[1])
