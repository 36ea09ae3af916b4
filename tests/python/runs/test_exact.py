"""With --exact, one digest checks the whole path of recovery."""

import pytest

from danaus.replicas.faults import KINDS as ALL_KINDS
from running import QUICK, Run, clean_digest, gated, is_gone, train
from waiting import wait_until

pytestmark = pytest.mark.slow

EXACT = ("--exact", "--microbatches", 4, *QUICK)
# The cluster tests add that one.
KINDS = [kind for kind in ALL_KINDS if kind != "host"]


def test_replicas_and_a_resume_change_no_bit(tmp_path):
    flags = (*EXACT, "--steps", 40)
    alone = train(tmp_path / "alone", "--replicas", 1, *flags)
    four = train(tmp_path / "four", "--replicas", 4, *flags)
    assert len(four.summary["weights_sha256"]) == 4
    assert four.digest == alone.digest

    (tmp_path / "pause-25").touch()
    out = tmp_path / "killed"
    with Run(out, "--replicas", 3, "--checkpoint-every", 10, *flags, env=gated(tmp_path)) as killed:
        killed.wait_for("checkpoint", step=20)
        killed.wait_for("commit", step=25)
        family = killed.family()
    wait_until(lambda: all(map(is_gone, family)))
    resumed = train(out, "--resume", "--replicas", 2)
    assert [rollback["step"] for rollback in resumed.of("rollback")] == [20]
    assert resumed.digest == alone.digest
    assert resumed.summary["tokens"] == alone.summary["tokens"]
    resumed.check_committed_once()


def test_every_kind_of_fault_changes_no_bit(tmp_path):
    """The faulty run goes on until it has had them all, and the clean one then goes as far."""
    flags = (*EXACT, "--steps", 10**9)
    faults = ("--fault", ",".join(KINDS), "--fault-every", "50ms", "--max-faults", len(KINDS))
    # A slow machine may look hung too, and lose every holder. A checkpoint makes that harmless.
    hangs = ("--hang-timeout", "4s", "--checkpoint-every", 2)
    with Run(tmp_path / "faulty", *flags, *faults, *hangs) as faulty:
        for kind in KINDS:
            faulty.wait_for("fault_injected", kind=kind)
        for fault in faulty.of("fault_injected"):
            faulty.wait_for_failure_after(fault)
        faulty.wait_for_commit([0, 1, 2, 3])
        faulty.interrupt()
        faulty.finish(130)
    faulty.check_committed_once()
    assert faulty.digest == clean_digest(tmp_path, faulty.summary["steps"], *EXACT)
