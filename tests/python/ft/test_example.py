from pathlib import Path

import pytest

from running import Run

EXAMPLE = Path(__file__).parents[3] / "examples" / "fault_tolerant_loop.py"


@pytest.mark.slow
def test_the_example_learns_under_danaus_launch(tmp_path):
    flags = ("--replicas", 2, "--hang-timeout", "10m", "--join-timeout", "10m", EXAMPLE)
    with Run(tmp_path / "run", *flags, command="launch", env={"STEPS": "100"}) as run:
        run.finish()
    commits = run.of("commit")
    assert sorted(number for commit in commits for number in commit["batches"]) == [*range(200)]
    assert commits[-1]["loss"] < commits[0]["loss"] / 4
