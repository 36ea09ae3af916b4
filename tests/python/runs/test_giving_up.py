"""What cannot work is tried only so often: a start five times, and a microbatch twice."""

from running import QUICK, gated, train


def test_one_replica_is_given_up_and_the_other_finishes(tmp_path):
    (tmp_path / "refuse-1").touch()
    run = train(tmp_path / "run", "--replicas", 2, "--steps", 3, *QUICK, env=gated(tmp_path))
    causes = [failure["cause"] for failure in run.of("proc_failed")]
    assert causes == [f"OSError: refused start {number}" for number in range(1, 6)]
    assert "GAVE UP on replica 1" in run.output
    assert list(run.summary["weights_sha256"]) == ["0"]
    run.check_committed_once()


def test_when_all_are_given_up_the_run_ends_with_the_first_cause(tmp_path):
    (tmp_path / "refuse-0").touch()
    (tmp_path / "refuse-1").touch()
    run = train(tmp_path / "run", "--replicas", 2, *QUICK, status=1, env=gated(tmp_path))
    assert len(run.of("proc_failed")) == 10
    (last_word,) = (line for line in run.output.splitlines() if "every replica" in line)
    assert last_word.endswith("OSError: refused start 1")


def test_poisoned_data_is_named_and_the_run_saves_and_ends(tmp_path):
    (tmp_path / "poison-4").touch()
    run = train(tmp_path / "run", "--replicas", 2, *QUICK, status=1, env=gated(tmp_path))
    assert "step 3 cannot commit: microbatch 4 gave a gradient that is not finite" in run.output
    assert [event["step"] for event in run.of("checkpoint")] == [2]
    assert len(run.of("proc_failed")) <= 1 and not run.of("given_up")


def test_a_script_with_no_state_to_heal_fails_before_its_first_step(tmp_path):
    script = tmp_path / "stateless.py"
    script.write_text("from danaus.ft.member import Member\nMember.from_environment().begin()\n")
    run = train(tmp_path / "run", "--replicas", 1, script, command="launch", status=1)
    assert "no state is registered" in run.of("proc_failed")[0]["cause"]
    assert "no state is registered" in run.output and not run.of("quorum")
