"""Actors defined in a notebook, on a real Jupyter kernel."""

import os
import sys
import tempfile

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from contract.helpers import wait_for_exit
from waiting import PATIENCE

GREETER = """
class Greeter(Actor):
    @endpoint
    def greet(self):
        return f"{greeting} {current_rank().rank}"

    @endpoint
    def {extra}(self):
        print("printed by a proc")
        return os.getpid()
"""


@pytest.fixture
def sockets():
    # A socket's path must be shorter than those of tmp_path may be.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


@pytest.fixture
def kernel(tmp_path, sockets):
    manager = KernelManager(
        transport="ipc", ip=f"{sockets}/k", connection_file=str(tmp_path / "kernel.json")
    )
    manager._kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    manager.start_kernel(cwd=tmp_path, env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    yield manager
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


@pytest.fixture
def run_cell(kernel):
    client = kernel.blocking_client()
    client.start_channels()
    client.wait_for_ready(PATIENCE)

    def run(cell):
        printed = []

        def collect(message):
            if message["content"].get("name") == "stdout":
                printed.append(message["content"]["text"])

        reply = client.execute_interactive(cell, output_hook=collect, timeout=PATIENCE)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(printed)

    yield run
    client.stop_channels()


def greeter(greeting, extra):
    return GREETER.replace("{greeting}", greeting).replace("{extra}", extra)


def test_a_class_can_be_redefined_and_spawned_on_the_same_procs(kernel, run_cell):
    run_cell("import os, danaus\nfrom danaus.actor import Actor, current_rank, endpoint, this_host")
    run_cell("danaus.configure(enable_log_forwarding=True)")
    run_cell("procs = this_host().spawn_procs({'gpus': 2})")
    run_cell("await procs.logging_option(stream_to_client=True, aggregate_window_sec=3600)")
    run_cell(greeter("hello", "old_pid"))
    run_cell("old = procs.spawn('greeter', Greeter)")
    assert run_cell("print(old.greet.call().get().values())") == "['hello 0', 'hello 1']\n"

    run_cell(greeter("goodbye", "new_pid"))
    run_cell("new = procs.spawn('greeter', Greeter)")
    assert run_cell("print((await new.greet.call()).values())") == "['goodbye 0', 'goodbye 1']\n"
    assert run_cell("print((await old.greet.call()).values())") == "['hello 0', 'hello 1']\n"

    assert "[2 similar log lines]" in run_cell("pids = await new.new_pid.call()")
    pids = run_cell("print(*pids.values())").split()
    kernel.shutdown_kernel()
    wait_for_exit(pids)
