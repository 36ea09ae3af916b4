"""The journal, the totals and the injector, with no processes."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from danaus._text import printable
from danaus.replicas import journal
from danaus.replicas.injector import Injector
from danaus.replicas.job import FaultPlan
from danaus.replicas.progress import Progress


def commit(t, step, replicas=(0, 1)):
    return {"t": t, "event": "commit", "step": step, "replicas": list(replicas), "tokens": 10}


def test_a_torn_line_spoils_no_other(tmp_path):
    (tmp_path / "events.jsonl").write_text(json.dumps(commit(0, 1)) + '\n[]\n{"t": 1, "eve')
    writer = journal.Journal(tmp_path)
    writer.write(commit(2, 2) | {"loss": math.nan})
    writer.close()
    assert list(journal.read(tmp_path)) == [commit(0, 1), commit(2, 2) | {"loss": None}]


def test_events_wait_for_room_on_the_disk(tmp_path, monkeypatch):
    real_write, room = journal.os.write, [30]

    def write(file, data):
        if not room[0]:
            raise OSError(28, "No space left on device")
        written = real_write(file, data[: room[0]])
        room[0] -= written
        return written

    writer = journal.Journal(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(journal, "os", SimpleNamespace(write=write))
        writer.write(commit(0, 1))
        writer.write(commit(1, 2))
    assert writer.error.errno == 28
    writer.close()
    assert writer.error is None
    assert list(journal.read(tmp_path)) == [commit(0, 1), commit(1, 2)]


def test_time_lost_is_the_delay_of_commits_around_a_fault():
    progress = Progress(2)
    for event in (
        {"t": 0, "event": "quorum", "replicas": [0, 1]},
        *(commit(t, t) for t in (1, 2, 3)),
        {"t": 3.5, "event": "proc_failed", "replica": 1},
        {"t": 3.5, "event": "quorum", "replicas": [0]},
        commit(4.25, 4, [0]),
        {"t": 4.25, "event": "quorum", "replicas": [0, 1]},
        commit(5.25, 5),
    ):
        progress.add(event)
    totals = progress.totals()
    assert (totals.steps, totals.tokens, totals.failures) == (5, 50, 1)
    assert (totals.seconds_lost, totals.seconds_away) == pytest.approx((0.25, 1.75))


def test_a_stored_journal_opens():
    progress = Progress(2, journal.read(Path(__file__).with_name("format-1")))
    totals = progress.totals()
    assert (totals.steps, totals.tokens, totals.failures) == (3, 192, 2)


def test_the_injector_spares_the_last_holder_and_waits_for_each_fault_to_land():
    injector = Injector(FaultPlan(("kill", "nan"), every=2, most=2), ranks=1)
    assert injector.due_at() is None
    injector.committed(10)
    assert injector.due_at() == 12
    assert injector.choose({3}, 12) is None
    first = injector.choose({1, 3}, 12)
    injector.committed(13)
    assert injector.due_at() is None
    injector.failed(first.replica)
    assert injector.due_at() == 15
    second = injector.choose({1, 3}, 15)
    assert {first.kind, second.kind} == {"kill", "nan"}
    injector.failed(second.replica)
    injector.committed(16)
    assert injector.due_at() is None


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\x07\n\tb") == "a\ufffd[2J\ufffd\n\tb"
