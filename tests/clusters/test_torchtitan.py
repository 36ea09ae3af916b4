"""TorchTitan from PyPI trains on two replicas of two procs, of which one is killed and heals."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from network import why_unavailable
from running import Run

ROOT = Path(__file__).parents[2]
PEER_ENV = [ROOT / "scripts/peer-env", "torchtitan"]
PYTHON = ROOT / "build/peers/torchtitan/bin/python"
LONG = 1800

LAUNCH = "--replicas 2 --procs 2 --preload torchtitan_setup --hang-timeout 30m --join-timeout 30m"
TITAN = (
    "--debug.seed 0 --training.steps 1000000 --training.seq_len 32"
    " --checkpoint.interval 1000000"
    f" --comm.train_timeout_seconds {LONG} --fault_tolerance.process_group_timeout_ms {LONG}000"
)
METHODS = {
    "allreduce": "--fault_tolerance.semi_sync_method None",
    "diloco": "--fault_tolerance.semi_sync_method diloco --fault_tolerance.sync_steps 4",
}
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("python", "examples")),
    **{f"TORCHFT{kind}_TIMEOUT_SEC": str(LONG) for kind in ("", "_QUORUM", "_CONNECT")},
}

pytestmark = pytest.mark.timeout(2 * LONG)


@pytest.fixture(scope="module", autouse=True)
def _installed():
    if reason := why_unavailable():
        pytest.skip(reason)
    subprocess.run(PEER_ENV, check=True)


def found(pattern, run, replica, incarnation):
    logs = sorted((run.out / "logs").glob(f"replica-{replica}.{incarnation}.*"))
    return [re.findall(pattern, log.read_text()) for log in logs]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["local", "slurm"])
def test_a_killed_replica_heals_and_both_end_alike(place, method, tmp_path, request):
    if place == "slurm":
        enter, where = (
            request.getfixturevalue("slurm").command,
            ["--on", "slurm", "--host-timeout", "30m"],
        )
    else:
        enter, where = lambda words: [*PEER_ENV, *words], []
    script = [Path(__file__).with_name("torchtitan_victim.py"), "--dump_folder", tmp_path / "titan"]
    with Run(
        tmp_path / "run",
        *[*LAUNCH.split(), *where, *script, *TITAN.split(), *METHODS[method].split()],
        command="launch",
        env=ENVIRONMENT | {"HF_HOME": str(tmp_path / "hub")},
        within=lambda words: enter([str(PYTHON), *words[1:]]),
    ) as run:
        assert run.process.wait(LONG) == 0

    assert run.summary["finished"] == [0, 1]
    (failure,) = run.of("proc_failed")
    assert failure["replica"] == 1 and "SIGKILL" in failure["cause"]
    assert [heal["donors"] for heal in run.of("heal", replica=1) if heal["step"]] == [[0]]
    commits = [commit["replicas"] for commit in run.of("commit")]
    assert commits[0] == commits[-1] == [0, 1]

    ending = r"ended at step (\d+) with weights (\w+)"
    survivor, healed = found(ending, run, 0, 1), found(ending, run, 1, 2)
    assert survivor == healed and survivor[0] != survivor[1] != []
    losses = [float(loss) for loss in found(r"loss:\s+([\d.]+)", run, 0, 1)[0]]
    assert min(losses[-4:]) < losses[0] - 1
    last_step = survivor[0][0][0]
    assert (tmp_path / f"titan/checkpoint/step-{last_step}/.metadata").exists()
