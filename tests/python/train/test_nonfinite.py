"""Q6 with no other replica to try a microbatch on, and what a poisoned run saves."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from danaus.train import checkpoints
from train import crew, rigs

DILOCO = {"sync": "diloco", "sync_every": 2}


def test_a_passing_nan_is_computed_again_and_leaves_no_trace(tmp_path):
    clean = crew.train(tmp_path / "clean", replicas=1, steps=2)
    spoiled = crew.train(tmp_path / "spoiled", replicas=1, steps=2, rig=rigs.spoil_a_gradient)
    assert spoiled.results == clean.results
    assert [event["microbatch"] for event in spoiled.of("nonfinite")] == [0]
    assert [event["microbatches"] for event in spoiled.of("work_discarded")] == [1]


@pytest.mark.parametrize(
    ("flags", "saved"),
    [({"replicas": 2}, 1), ({"replicas": 1, "procs": 2}, 3), ({"replicas": 1, **DILOCO}, 2)],
    ids=["ddp", "sharded", "diloco"],
)
def test_poison_is_named_and_the_last_commit_is_saved(tmp_path, flags, saved):
    out = tmp_path / "run"
    outcome = crew.train(out, steps=6, rig=rigs.poison_a_microbatch, may_fail=True, **flags)
    assert [event["microbatch"] for event in outcome.of("poisoned")] == [rigs.POISON]
    assert len(outcome.errors) == outcome.settings.replicas * outcome.settings.procs
    assert all("PoisonedError" in error for error in outcome.errors)
    checkpoint = checkpoints.newest(out)
    assert checkpoint.step == outcome.of("commit")[-1]["step"] == saved
    dcp_to_torch_save(checkpoint.path, tmp_path / "state.pt")
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "state.pt").values())
