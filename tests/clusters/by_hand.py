"""Workers that a test starts by hand, for `--hosts`."""

import contextlib
import os
import subprocess
import sys

from running import die_with_parent


class Workers(contextlib.ExitStack):
    """They share a key of their own. Pass `env` to the controller too."""

    def __init__(self, folder):
        super().__init__()
        self.env = {"DANAUS_KEY_FILE": str(folder / "key"), "OMP_NUM_THREADS": "1"}
        self.processes = {}

    def start(self, listen="tcp://127.0.0.1:0", env=None, within=list):
        """Gives its address."""
        command = [sys.executable, "-m", "danaus", "worker", "--listen", listen, "--grace", "10m"]
        process = subprocess.Popen(
            within(command),
            env=os.environ | self.env | (env or {}),
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=die_with_parent,
        )
        self.enter_context(process)
        self.callback(process.kill)
        address = process.stdout.readline().strip()
        assert address, "the worker did not start"
        self.processes[address] = process
        return address
