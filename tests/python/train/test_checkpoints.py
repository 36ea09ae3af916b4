"""Finding, publishing and pruning checkpoints, whatever their files hold."""

import os

import pytest

from danaus.errors import UsageError
from danaus.train import checkpoints


def write(out, step, content=b"weights"):
    draft = checkpoints.draft_of(out, step, "writer")
    with checkpoints.drafting(draft):
        (draft / "shard").write_bytes(content)
        checkpoints.seal(draft, step, b"ledger")
        return checkpoints.publish(draft, out, step)


def names(out):
    return sorted(os.listdir(out / "checkpoints"))


def test_only_the_newest_few_are_kept(tmp_path):
    assert checkpoints.newest(tmp_path) is None
    for step in (8, 9, 10, 11, 10**9):
        write(tmp_path, step)
    assert names(tmp_path) == ["step-00000010", "step-00000011", "step-1000000000"]
    newest = checkpoints.newest(tmp_path)
    assert (newest.step, newest.ledger) == (10**9, b"ledger")


def replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: replace(path / "shard", b"w", b"v"), "shard does not match"),
        (lambda path: (path / "shard").unlink(), "shard: No such file"),
        (lambda path: (path / "manifest.json").unlink(), "manifest.json: No such file"),
        (lambda path: os.truncate(path / "manifest.json", 30), "cannot be parsed"),
        (lambda path: (path / "manifest.json").write_text("[]"), "cannot be parsed"),
        (lambda path: replace(path / "manifest.json", b'"step": 2', b'"step": 3'), "not match"),
    ],
)
def test_a_damaged_one_is_passed_over_with_a_note_and_then_replaced(tmp_path, damage, words):
    write(tmp_path, 1)
    write(tmp_path, 2)
    damage(checkpoints.path_of(tmp_path, 2))
    notes = []
    assert checkpoints.newest(tmp_path, notes).step == 1
    (note,) = notes
    assert "step-00000002 is damaged" in note
    assert words in note
    assert write(tmp_path, 2)
    assert checkpoints.newest(tmp_path).step == 2


def test_damaged_later_ones_do_not_push_out_a_whole_one(tmp_path):
    for step in (7, 8, 9):
        write(tmp_path, step)
        (checkpoints.path_of(tmp_path, step) / "shard").unlink()
    write(tmp_path, 1)
    assert checkpoints.newest(tmp_path).step == 1


def test_a_whole_one_is_never_replaced(tmp_path):
    assert write(tmp_path, 1, b"first")
    assert not write(tmp_path, 1, b"second")
    assert names(tmp_path) == ["step-00000001"]
    assert (checkpoints.newest(tmp_path).path / "shard").read_bytes() == b"first"


def test_a_later_format_is_refused_rather_than_passed_over(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 2)
        write(tmp_path, 1)
    with pytest.raises(UsageError, match="has format 2; this Danaus reads 1"):
        checkpoints.newest(tmp_path)


def test_sweep_spares_a_live_writer(tmp_path):
    dead, live = (checkpoints.draft_of(tmp_path, 1, writer) for writer in ("dead", "live"))
    dead.mkdir(parents=True)
    with checkpoints.drafting(live):
        checkpoints.sweep(tmp_path)
        assert names(tmp_path) == [live.name]
