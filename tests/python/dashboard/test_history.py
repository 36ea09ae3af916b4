"""What the dashboard makes of a run's events."""

import json
import random
import shutil
from pathlib import Path

import pytest

from danaus import _journal
from danaus.dashboard.history import History
from danaus.dashboard.summary import details, summarize
from danaus.errors import UsageError
from fake_runs import beginning, commit, eventful, heal, line, trainer, write_run


def read(out):
    history = History(out)
    history.update()
    return history


def test_a_recovery_is_parted_into_phases(tmp_path):
    events = [
        *beginning(100, 2),
        *(commit(100 + step, step, [0, 1]) for step in (1, 2, 3)),
        line(103.25, "fault_injected", kind="kill", replica=1),
        trainer(103.5, "proc_failed", 1, 1, cause="was killed", traceback="Trace"),
        commit(104, 4, [0]),
        trainer(104.25, "proc_started", 1, 2),
        commit(105, 5, [0]),
        heal(105.5, 1, 0.25),
        commit(106, 6, [0, 1]),
    ]
    run = summarize(read(write_run(tmp_path / "run", events)))
    phases = {"detect": 0.25, "restart": 0.75, "start up": 1, "heal": 0.25, "first step": 0.5}
    assert run["failures"][0]["recovery"] == phases
    assert run["replicas"][1]["lane"] == [
        (0, 1, "starting"),
        (1, 3.5, "training"),
        (3.5, 4.25, "down"),
        (4.25, 5.25, "starting"),
        (5.25, 5.5, "healing"),
        (5.5, 6, "training"),
    ]
    assert run["curves"]["active"] == [2, 2, 2, 1, 1, 2]
    assert run["curves"]["goodput"] == [None, 100, 100, 50, 50, 100]
    assert run["goodput"] == 0.8


def test_a_released_record_opens_and_its_rollback_counts(tmp_path):
    sample = Path(__file__).parents[1] / "runs" / "format-1"
    run = summarize(read(shutil.copytree(sample, tmp_path / "run")))
    assert (run["step"], run["tokens"], run["failure_count"]) == (3, 3 * 64, 2)
    assert not run["unreadable"]


def test_a_later_format_is_refused(tmp_path):
    first = line(1, "proc_started", role="controller", pid=1, host="a", format=2)
    with pytest.raises(UsageError, match="has format 2; this Danaus reads 1"):
        read(write_run(tmp_path / "run", [first]))


def test_the_pause_before_a_resumption_is_left_out(tmp_path):
    first = [*beginning(100, 1), commit(101, 1, [0]), commit(102, 2, [0])]
    second = [*beginning(9000, 1), line(9000, "resumed", step=2), commit(9001, 3, [0])]
    run = summarize(read(write_run(tmp_path / "run", first + second)))
    assert run["curves"]["t"] == [1, 2, 3]


def test_the_slowest_replica_waits_least(tmp_path):
    run = summarize(read(write_run(tmp_path / "run", eventful(4, 30, 10))))
    assert run["slowest"] == {"replica": 2, "ratio": pytest.approx(9 / 7)}


def test_a_file_read_in_any_pieces_gives_the_same(tmp_path):
    text = "".join(eventful(4, 2500, 40)).encode()
    whole = summarize(read(write_run(tmp_path / "a" / "run", [text.decode()])))
    history, chance, written = History(write_run(tmp_path / "b" / "run", [])), random.Random(1), 0
    with (history.out / "events.jsonl").open("ab", buffering=0) as file:
        while written < len(text):
            written += file.write(text[written : written + chance.randrange(1, 9000)])
            history.update()
    assert summarize(history) == whole
    assert whole["step"] == 2500
    assert len(whole["curves"]["t"]) <= 401


def test_commits_in_another_layout_read_alike(tmp_path):
    lines = list(eventful(3, 60, 10))
    compact = [json.dumps(json.loads(each), sort_keys=True) + "\r\n" for each in lines]
    plain, other = read(write_run(tmp_path / "a", lines)), read(write_run(tmp_path / "b", compact))
    assert _journal.scan(commit(1, 1, [0]).encode(), 0, 0)[0] > 0
    assert _journal.scan(compact[-4].encode(), 0, 0)[0] == 0
    for column in ("times", "steps", "tokens", "losses", "replicas"):
        assert getattr(plain.commits, column) == pytest.approx(getattr(other.commits, column))


def test_damaged_lines_are_counted_and_do_no_harm(tmp_path):
    damaged = [
        "[1]\n",
        '{"t": "x", "event": "commit"}\n',
        '{"t": NaN, "event": "heal"}\n',
        commit(101, 1, [64]),
        commit(101, 1, [0])[:40] + "\n",
        "[" * 100_000 + "\n",
        trainer(101, "proc_failed", -1, 1, cause=""),
        "\0\0\0\n",
    ]
    events = [*beginning(100, 1), *damaged, commit(102, 1, [0], None), commit(103, 2, [0])[:-9]]
    run = summarize(read(write_run(tmp_path / "run", events)))
    assert (run["unreadable"], run["step"], run["loss"]) == (len(damaged), 1, None)
    json.dumps(run, allow_nan=False)


def test_a_log_that_is_a_link_is_not_followed(tmp_path):
    failed = [trainer(101, "proc_failed", replica, 1, cause="died") for replica in (0, 1)]
    out = write_run(tmp_path / "run", [*beginning(100, 2), *failed])
    (out / "logs").mkdir()
    (out / "logs" / "replica-0.1.procs.0.log").write_text("its words\n")
    (out / "logs" / "replica-1.1.procs.0.log").symlink_to("replica-0.1.procs.0.log")
    assert [details(read(out), number)["log"] for number in (0, 1)] == ["its words\n", ""]
