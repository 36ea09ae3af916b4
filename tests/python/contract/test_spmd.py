import asyncio
import json
import os
import socket
import sys

import pytest

from contract.helpers import Worker
from contract.marks import danaus_only
from danaus.actor import ActorError
from danaus.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async
from danaus.tools.network import AddrType

REPORT = """
import json, os, sys
with open(sys.argv[1] + os.environ["RANK"], "w") as file:
    json.dump([__name__, os.environ["MASTER_PORT"], os.getpid(), sys.argv[2:]], file)
"""


def environments(procs):
    return procs.spawn("worker", Worker).run.call(lambda: dict(os.environ)).get().values()


def test_every_proc_gets_torchruns_variables(procs):
    setup_torch_elastic_env(procs.flatten("all").split(all=("nodes", "any"), any=2), "head", 1234)
    for rank, environment in enumerate(environments(procs)):
        expected = {
            "MASTER_ADDR": "head",
            "MASTER_PORT": 1234,
            "RANK": rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": 4,
            "ROLE_WORLD_SIZE": 4,
            "LOCAL_RANK": rank % 2,
            "LOCAL_WORLD_SIZE": 2,
            "GROUP_RANK": rank // 2,
            "GROUP_WORLD_SIZE": 2,
            "ROLE_NAME": "rank",
        }
        assert {name: environment[name] for name in expected} == {
            name: str(value) for name, value in expected.items()
        }


def test_the_first_proc_supplies_the_master_by_default(procs):
    asyncio.run(setup_torch_elastic_env_async(procs))
    ((host, port),) = {(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in environments(procs)}
    assert host == socket.gethostname()
    assert 0 < int(port) < 2**16


def test_the_master_may_be_an_address(new_procs):
    # This machine's name need not resolve.
    procs = new_procs(
        {"gpus": 1}, bootstrap=lambda: setattr(socket, "gethostname", lambda: "localhost")
    )
    setup_torch_elastic_env(procs, use_ipaddr=AddrType.IPv4)
    assert environments(procs)[0]["MASTER_ADDR"] == "127.0.0.1"


@pytest.mark.parametrize("half", [{"master_addr": "head"}, {"master_port": 1234}])
def test_address_and_port_go_together(procs, half):
    with pytest.raises(AssertionError):
        setup_torch_elastic_env(procs, **half)


@pytest.mark.parametrize("as_module", [False, True])
def test_main_runs_a_script_or_module_inside_each_proc(procs, tmp_path, as_module):
    (tmp_path / "spmd_report.py").write_text(REPORT)
    workers = procs.spawn("worker", Worker)
    workers.run.call(lambda: sys.path.insert(0, str(tmp_path))).get()
    program = ["-m", "spmd_report"] if as_module else [str(tmp_path / "spmd_report.py")]
    arguments = [*program, str(tmp_path / "rank"), "--flag"]
    assert (
        procs.spawn("spmd", SPMDActor).main.call("head", 99, arguments).get().values() == [True] * 4
    )
    for point, pid in workers.pid.call().get():
        report = json.loads((tmp_path / f"rank{point.rank}").read_text())
        assert report == ["__main__", "99", pid, ["--flag"]]


def test_main_needs_a_script(procs):
    error = procs.spawn("spmd", SPMDActor).main.call("head", 99, []).exception()
    assert isinstance(error.exception, ValueError)


@danaus_only("lets SystemExit kill the actor")
def test_a_script_may_exit(new_procs, tmp_path):
    script = tmp_path / "exits.py"
    script.write_text("import sys; sys.exit(int(sys.argv[1]))")
    actor = new_procs({"gpus": 1}).spawn("spmd", SPMDActor)
    assert actor.main.call_one("head", 99, [str(script), "0"]).get() is True
    with pytest.raises(ActorError, match="exited with 3"):
        actor.main.call_one("head", 99, [str(script), "3"]).get()
