"""Whole programs written for torchft, in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ON_DANAUS = [sys.executable, "-m", "danaus", "run", "--compat"]
ON_TORCHFT = [ROOT / "scripts/peer-env", "torchft", "python"]


def output_of(*command, **variables):
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-5000:]
    return run.stdout.splitlines()


def losses(runner, example):
    script = ROOT / "examples" / f"torchft_{example}.py"
    return json.loads(output_of(*runner, HERE / "under_torchrun.py", script)[-1])


@pytest.mark.parametrize(
    ("example", "last_losses"),
    [("ddp", [0.1166, 0.1521]), pytest.param("diloco", [0.2182, 0.1292], marks=pytest.mark.slow)],
)
def test_an_example_ends_where_it_does_on_torchft(example, last_losses):
    """The figures are from torchft 0.2.0. The tolerance is for other processors' rounding."""
    assert [run[-1] for run in losses(ON_DANAUS, example)] == pytest.approx(last_losses, rel=0.01)


@pytest.mark.skipif("COMPARE_WITH_TORCHFT" not in os.environ, reason="run `make test-torchft`")
@pytest.mark.parametrize("example", ["ddp", "diloco"])
def test_every_loss_agrees_with_torchft(example):
    for ours, theirs in zip(losses(ON_DANAUS, example), losses(ON_TORCHFT, example), strict=True):
        assert len(ours) == 60
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_a_sharded_replica_is_killed_and_heals(make_job, tmp_path):
    lines = output_of(
        sys.executable,
        HERE / "fsdp_job.py",
        tmp_path,
        TORCHFT_LIGHTHOUSE=make_job(2).lighthouse.address,
        TORCHFT_QUORUM_TIMEOUT_SEC="240",
        OMP_NUM_THREADS="1",
    )
    ends = [json.loads(line) for line in lines if line.startswith("{")]
    first, second = (
        {end["rank"]: (end["step"], end["shards"]) for end in ends if end["replica"] == replica}
        for replica in range(2)
    )
    assert first == second
    assert first[0] != first[1]
