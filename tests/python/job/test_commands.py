"""`danaus apply`, `exec`, `kill` and `context`."""

import sys
from pathlib import Path

import pytest

from danaus.cli import main
from danaus.job import job_load
from scenes import HOSTILE

JOBS = """
from danaus.job import LocalJob, ProcessJob
two = ProcessJob({"first": 2, "second": 1})
local = LocalJob()
"""
PLACE = ["sh", "-c", "echo $DANAUS_RANK_hosts of $MONARCH_SIZE_hosts; exit $DANAUS_RANK_hosts"]


@pytest.fixture(autouse=True)
def jobs(in_own_folder):
    Path("some_jobs.py").write_text(JOBS)


@pytest.fixture
def danaus(here):
    def run(*words, status=0, **options):
        done = here.danaus(*words, **options)
        assert (done.returncode, done.stderr) == (status, "")
        return done.stdout

    return run


@pytest.fixture
def quickly(monkeypatch, capsys):
    """In this process, for what needs no hosts."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["danaus", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    yield run
    sys.modules.pop("some_jobs", None)


def test_commands_run_on_the_hosts_that_were_applied(danaus):
    assert danaus("apply", "some_jobs.two") == "first: 2 hosts\nsecond: 1 host\n"
    job = job_load()
    assert danaus("exec", *PLACE) == "0 of 2\n"
    assert danaus("exec", "--point", "hosts=1", "--", *PLACE, status=1) == "1 of 2\n"
    folder = Path(danaus("exec", "--all", *PLACE, status=1).removeprefix("Output: ").strip())
    saved = {
        str(file.parent.relative_to(folder)): file.read_text()
        for file in folder.rglob("stdout.txt")
    }
    assert saved == {
        "first/hosts_0": "0 of 2\n",
        "first/hosts_1": "1 of 2\n",
        "second/hosts_0": "0 of 1\n",
    }
    script = ["exec", "-e", f"A={HOSTILE}=", "--per-host", "g=2", "--script", "-", HOSTILE]
    assert danaus(*script, input='echo "$A $1"') == f"{HOSTILE}= {HOSTILE}\n" * 2
    assert job_load().apply_id == job.apply_id

    assert danaus("kill") == "Killed the job of context default\n"
    assert not job.can_run(job)
    assert danaus("exec", "--kill", "-m", "timeit", "--help").startswith("Tool for measuring")
    assert danaus("kill") == "Context default has no job\n"


def test_each_context_has_its_own_job(danaus, quickly):
    danaus("apply", "some_jobs.two")
    first = job_load()
    assert quickly("context", "create", "other") == quickly("context", "use", "other") == (0, "")
    assert quickly("context", "ls") == (0, "  default\n* other\n")
    assert quickly("apply") == (
        1,
        "danaus: the context other has no job: run `danaus apply MODULE.ATTRIBUTE`\n",
    )
    danaus("apply", "some_jobs.two")
    second = job_load()
    assert first.can_run(first) and second.apply_id != first.apply_id

    assert quickly("context", "rm", "other") == (0, "")
    assert quickly("context", "ls") == (0, "* default\n")
    assert job_load().apply_id == first.apply_id
    assert (first.can_run(first), second.can_run(second)) == (True, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("apply some_jobs", "name a job as MODULE.ATTRIBUTE"),
        ("apply absent.job", "No module named 'absent'"),
        ("apply some_jobs.three", "some_jobs has: some_jobs.two, some_jobs.local"),
        ("context create ../up", "cannot name a context"),
        ("context create default", "already"),
        ("context use absent", "no context 'absent'; there are: default"),
        ("context rm ..", "no context '..'"),
        ("context rm", "takes a name"),
        ("kill absent", "no context 'absent'"),
        ("exec", "give a command"),
        ("exec --all --one true", "only one of"),
        ("exec --al true", "No such option: --al"),
        ("exec -e A true", "-e takes NAME=VALUE"),
        ("exec --point hosts=x true", "a number for hosts"),
        ("exec --script absent.sh", "No such file"),
        ("shell --mesh a", "not offered"),
    ],
)
def test_a_mistake_gets_one_line(quickly, words, message):
    status, said = quickly(*words.split())
    assert (status, said.count("\n")) == (2, 1)
    assert message in said
