"""`danaus launch` runs a user's script under supervision."""

import json
import signal
import textwrap
from pathlib import Path

import pytest

from running import Run

PATIENT = ("--hang-timeout", "10m", "--join-timeout", "10m")


def launch(tmp_path, source, *flags, arguments=()):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    return Run(tmp_path / "run", *PATIENT, *flags, script, *arguments, command="launch")


def test_a_script_gets_what_torchrun_gives_and_is_restarted(tmp_path):
    source = """
        import json, os, signal, sys
        import torch, torch.distributed as dist

        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        names = ("REPLICA_GROUP_ID", "LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT")
        seat = "".join(os.environ[name] for name in names)
        if seat == "110":
            sys.exit(7)
        dist.barrier()
        with open(os.path.join(sys.argv[1], seat + ".json"), "w") as file:
            json.dump([__name__, sys.argv[2:], total.item()], file)
        print("printed by", seat)
    """
    arguments = (tmp_path, "--replicas", "$HOME; x")
    with launch(tmp_path, source, "--replicas", 2, "--procs", 2, arguments=arguments) as run:
        run.finish()
    seen = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    expected = ["__main__", ["--replicas", "$HOME; x"], 3]
    assert seen == dict.fromkeys(("000", "010", "101", "111"), expected)
    (failure,) = run.of("proc_failed")
    assert (failure["replica"], failure["rank"]) == (1, 1)
    assert "exit(7)" in failure["cause"]
    assert run.summary["finished"] == [0, 1]
    assert any("printed by 111" in log.read_text() for log in (run.out / "logs").iterdir())


def test_a_torchft_script_trains_through_kills(tmp_path):
    script = Path(__file__).with_name("torchft_script.py")
    faults = ("--fault", "kill,lighthouse", "--fault-every", "50ms", "--max-faults", 4)
    flags = ("--compat", "--replicas", 3, *PATIENT, *faults, script, tmp_path)
    with Run(tmp_path / "run", *flags, command="launch") as run:
        run.until(lambda: len(run.of("proc_failed")) == 4, "four faults")
        last = run.of("proc_failed", role="trainer")[-1]["t"]
        run.until(lambda: any(heal["t"] > last for heal in run.of("heal")), "the last heal")
        run.wait_for_commit([0, 1, 2])
        (tmp_path / "enough").touch()
        run.finish()
    weights = [path.read_text() for path in tmp_path.glob("weights-*")]
    assert len(weights) == 3
    assert len(set(weights)) == 1
    steps = [commit["step"] for commit in run.of("commit")]
    assert steps == list(range(1, len(steps) + 1))


def test_a_replica_that_fails_after_the_last_step_waits_for_no_quorum(tmp_path):
    source = f"""
        import os, runpy, sys, time

        runpy.run_path({str(Path(__file__).with_name("torchft_script.py"))!r})
        while os.environ["REPLICA_GROUP_ID"] == "1":
            time.sleep(0.01)
            assert not os.path.exists(os.path.join(sys.argv[1], "fail"))
    """
    (tmp_path / "enough").touch()
    with launch(tmp_path, source, "--compat", "--min-replicas", 2, arguments=[tmp_path]) as run:
        run.wait_for("replica_finished", replica=0)
        (tmp_path / "fail").touch()
        run.finish()
    assert run.summary["finished"] == [0]


@pytest.mark.slow
def test_replicas_whose_clean_up_hangs_are_replaced(tmp_path):
    script = Path(__file__).with_name("torchft_script.py")
    flags = ("--compat", "--replicas", 3, *PATIENT, "--hang-timeout", "4s", script, tmp_path)
    with Run(tmp_path / "run", *flags, command="launch") as run:
        run.wait_for_commit([0, 1, 2])
        for replica in (1, 2):
            (tmp_path / f"stick-{replica}-1").touch()
        for replica in (1, 2):
            run.wait_for("proc_started", replica=replica, incarnation=2)
        run.wait_for_commit([0, 1, 2])


def test_a_signal_is_passed_on_and_nothing_is_restarted(tmp_path):
    source = """
        import pathlib, signal, sys, time

        folder = pathlib.Path(sys.argv[1])
        signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / "saved").touch()))
        (folder / "ready").touch()
        while True:
            time.sleep(0.01)
    """
    with launch(tmp_path, source, "--replicas", 1, arguments=[tmp_path]) as run:
        run.wait_for("proc_started", role="trainer")
        run.until((tmp_path / "ready").exists)
        run.process.send_signal(signal.SIGTERM)
        run.finish(1)
    assert (tmp_path / "saved").exists()
    assert len(run.of("proc_started", role="trainer")) == 1


def test_after_ctrl_c_one_rank_can_save_though_the_other_has_failed(tmp_path):
    source = """
        import os, pathlib, sys, time
        import psutil

        folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
        try:
            (folder / f"pid-{rank}").write_text(str(os.getpid()))
            (folder / f"ready-{rank}").touch()
            while True:
                time.sleep(0.01)
        finally:
            if rank == "0":
                while psutil.pid_exists(int((folder / "pid-1").read_text())):
                    time.sleep(0.01)
                (folder / "saved").touch()
    """
    with launch(tmp_path, source, "--replicas", 1, "--procs", 2, arguments=[tmp_path]) as run:
        run.wait_for("proc_started", role="trainer")
        run.until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        run.interrupt()
        run.finish(130)
    assert (tmp_path / "saved").exists()
    assert not run.of("proc_failed")


def test_a_rank_may_exit_at_once_with_status_0(tmp_path):
    source = """
        import os

        if os.environ["RANK"] == "1" or os.environ["DANAUS_INCARNATION"] == "2":
            os._exit(0)
        raise ValueError("only the first time")
    """
    with launch(tmp_path, source, "--replicas", 1, "--procs", 2) as run:
        run.finish()
    assert [f["cause"] for f in run.of("proc_failed")] == ["ValueError: only the first time"]
    assert run.summary["finished"] == [0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--replicas", 0), "--replicas"),
        (("--min-replicas", 3), "more than --replicas 2"),
        (("--fault", "nan"), "no kind 'nan'"),
        (("--fault", "kill", "--replicas", 1), "needs --replicas 2"),
        (("--replcas", 3), "No such option: --replcas"),
        (("--preload", "no_such_module"), "no module 'no_such_module'"),
        (("--fault-every", "soon"), "must be a time"),
        (("missing.py",), "no script missing.py"),
    ],
)
def test_bad_flags_give_one_line(tmp_path, flags, words):
    with launch(tmp_path, "", *flags) as run:
        run.finish(2)
    assert words in run.output
    assert len(run.output.splitlines()) == 1
    assert not run.out.exists()
