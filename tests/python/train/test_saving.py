"""Checkpoints that real trainers write and read."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

import running
from danaus.dashboard.history import History
from danaus.dashboard.summary import details, summarize
from danaus.train import checkpoints, saving
from danaus.train.presets import PRESETS
from danaus.train.ranks import Ranks
from train import crew, rigs
from waiting import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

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


def test_a_pretrained_run_in_format_1_opens_whole(tmp_path):
    """The sample is a toy Llama from a folder, after 4 exact steps and one failure."""
    out = shutil.copytree(Path(__file__).with_name("format-1-pretrained"), tmp_path / "run")
    stored = json.loads((out / "summary.json").read_text())
    (history := History(out)).update()
    shown = summarize(history)
    assert (shown["step"], shown["eval_loss"], shown["unreadable"]) == (4, stored["eval_loss"], 0)
    assert "told to fail" in details(history, 0)["log"]

    unchanged = crew.train(out, resume=True, replicas=1)
    assert unchanged.results[0].digest == stored["weights_sha256"]["0"]
    assert unchanged.export.eval_loss == pytest.approx(stored["eval_loss"], rel=1e-4)
    further = crew.train(out, resume=True, steps=5)
    assert batches(further) == [8, 9] and further.export.eval_loss < stored["eval_loss"]


def test_a_background_save_holds_the_state_as_it_was(tmp_path, monkeypatch):
    changed, save = threading.Event(), saving.dcp.save
    monkeypatch.setattr(
        saving.dcp, "save", lambda *a, **k: changed.wait(PATIENCE) and save(*a, **k)
    )
    state = {"weight": torch.zeros(4)}
    saver = saving.Saver(tmp_path, "writer", Ranks(), lambda: True, lambda *_, **__: None)
    saver.start(state, 1, b"")
    state["weight"] += 1
    changed.set()
    saver.wait()
    saving.load(checkpoints.newest(tmp_path).path, state, Ranks())
    assert not state["weight"].any()


def test_an_evicted_writer_publishes_nothing(tmp_path):
    saver = saving.Saver(tmp_path, "writer", Ranks(), lambda: False, pytest.fail)
    with pytest.raises(checkpoints.SaveError, match="evicted"):
        saver.save({"weight": torch.zeros(4)}, 1, b"")
    assert not os.listdir(tmp_path / "checkpoints")


@pytest.mark.slow
def test_the_command_says_that_a_checkpoint_is_damaged_and_goes_on_in_another_shape(tmp_path):
    out = tmp_path / "run"
    running.train(out, *running.QUICK, "--replicas", 3, "--steps", 4, "--checkpoint-every", 2)
    os.truncate(checkpoints.path_of(out, 4) / "__0_0.distcp", 100)
    run = running.train(out, "--resume", "--replicas", 2, "--procs", 2, "--steps", 6)
    assert "step-00000004 is damaged: __0_0.distcp does not match its checksum" in run.output
    assert [event["step"] for event in run.of("rollback")] == [2]
    run.check_committed_once()
    assert run.summary["weights_sha256"] == {"0": run.digest, "1": run.digest}
