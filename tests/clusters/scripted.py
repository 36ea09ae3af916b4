"""A test's function as a script on one host of a network, with workers on the others."""

import os
import subprocess
import sys
from pathlib import Path

from contract.programs import script_of
from waiting import PATIENCE


class Cluster:
    """The script runs on the first host, and a worker on each of the others."""

    def __init__(self, network, workers, folder):
        self.network = network
        self.home, *self.hosts = network.hosts
        self.workers = workers
        self.folder = folder

    def start_workers(self, listen):
        """`listen` may refer to a field of `host`."""
        return [
            self.workers.start(listen.format(host=host), within=host.command) for host in self.hosts
        ]

    def start(self, program, **constants):
        (self.folder / "program.py").write_text(script_of(program, **constants))
        tests = Path(__file__).parent
        env = os.environ | self.workers.env | {"PYTHONPATH": f"{tests}:{tests.parent / 'python'}"}
        env["DANAUS_HOST_SPAWN_READY_TIMEOUT"] = f"{PATIENCE}s"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.home.start([sys.executable, "program.py"], cwd=self.folder, env=env, **pipes)


def finish(script):
    output = script.communicate("\n", timeout=2 * PATIENCE)[0]
    assert script.returncode == 0
    return output
