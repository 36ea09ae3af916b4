"""Checkpoints that real trainers write and read."""

import os
import shutil
from pathlib import Path

import pytest

from danaus.train import checkpoints
from danaus.train.presets import PRESETS
from train import crew, rigs

EXACT = {"exact": True, "microbatches": 3, "steps": 5}


def digests(outcome):
    return {result.digest for result in outcome.results.values()}


def batches(*outcomes):
    return sorted(n for o in outcomes for commit in o.of("commit") for n in commit["batches"])


def test_an_exact_run_resumed_behind_a_damaged_checkpoint_has_the_same_bits(tmp_path):
    out = tmp_path / "run"
    first = crew.train(out, replicas=1, checkpoint_every=2, **EXACT)
    assert [event["step"] for event in first.of("checkpoint")] == [2, 4, 5]
    for step in (4, 5):
        os.truncate(checkpoints.path_of(out, step) / "__0_0.distcp", 100)
    second = crew.train(out, resume=True, replicas=2)
    assert [commit["step"] for commit in second.of("commit")] == [3, 4, 5]
    assert "step-00000005 is damaged" in second.of("checkpoint_damaged")[0]["cause"]
    assert digests(second) == digests(first)
    assert checkpoints.newest(out).step == 5


@pytest.mark.parametrize("flags", [{}, {"sync": "diloco", "sync_every": 2}], ids=["ddp", "diloco"])
def test_resuming_with_other_numbers_of_procs_changes_only_the_rounding(tmp_path, flags):
    flags = flags | {"replicas": 1, "steps": 6, "batch_size": 6, "lr": 1e-3}
    whole = crew.train(tmp_path / "whole", **flags)
    out = tmp_path / "run"
    # Three ranks share no matrix's rows evenly.
    parts = [
        crew.train(out, stop_at=2, **flags),
        crew.train(out, stop_at=4, resume=True, procs=3),
        crew.train(out, resume=True, procs=1),
    ]
    assert batches(*parts) == list(range(6))
    assert parts[-1].export.eval_loss == pytest.approx(whole.export.eval_loss, rel=1e-4)


def test_resuming_a_finished_run_gives_its_weights_again(tmp_path):
    flags = {"sync": "diloco", "sync_every": 4, "fragments": 2, "fragment_delay": 1}
    first = crew.train(tmp_path / "run", replicas=2, steps=7, checkpoint_every=3, **flags)
    assert [event["step"] for event in first.of("checkpoint")] == [4, 6, 7]
    again = crew.train(tmp_path / "run", resume=True, replicas=1)
    assert not again.of("commit")
    assert digests(again) == digests(first)


@pytest.mark.parametrize("procs", [1, 2])
def test_a_full_disk_stops_no_training_and_loses_nothing_whole(tmp_path, procs):
    out = tmp_path / "run"
    crew.train(out, replicas=1, steps=4, stop_at=1)
    flags = {"procs": procs, "checkpoint_every": 2}
    full = crew.train(out, resume=True, rig=rigs.fill_the_disk, may_fail=True, **flags)
    assert full.results[0].step == 4
    (failure,) = full.of("checkpoint_failed")
    assert failure["cause"] == f"cannot write {checkpoints.path_of(out, 2)}: File too large"
    assert len(full.errors) == procs
    assert all("SaveError: cannot write" in error for error in full.errors)
    assert os.listdir(out / "checkpoints") == ["step-00000001"]
    assert checkpoints.newest(out).step == 1


def test_a_kill_in_the_middle_of_a_save_loses_nothing_whole(tmp_path):
    out = tmp_path / "run"
    crew.train(out, replicas=1, steps=2, stop_at=1)
    with pytest.raises(EOFError):
        crew.train(out, resume=True, rig=rigs.die_while_saving)
    assert sorted(os.listdir(out / "checkpoints")) == [".step-00000002.0-1", "step-00000001"]
    assert batches(crew.train(out, resume=True)) == [1]
    assert sorted(os.listdir(out / "checkpoints")) == ["step-00000001", "step-00000002"]


def test_a_run_in_format_1_can_be_resumed(tmp_path, monkeypatch):
    """The sample is a toy model on two procs, stopped after 4 of its 6 steps of DiLoCo."""
    monkeypatch.setitem(PRESETS, "toy", rigs.TOY)
    out = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    outcome = crew.train(out, resume=True, procs=1, rig=rigs.add_the_toy_model)
    assert batches(outcome) == [4, 5]
    assert outcome.export.eval_loss == pytest.approx(5.3543, rel=1e-3)
