"""What `make test-gpu` runs on real GPUs, through torch. With none, it fails."""

import sys

import pytest

from danaus import _gpu
from danaus._gpu import masks, survey
from rigging import APART, PROGRAMS, run
from running import QUICK, clean_digest, train
from scenarios import DETOUR, logs_of, train_through_faults


@pytest.fixture(scope="module", autouse=True)
def gpus():
    """Their number. Naming the platform keeps a run from falling back to the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_PLATFORM", _gpu.platform())
        count = len(survey.devices(masks.mended()))
        assert count, "there is no GPU that this torch can use: see danaus doctor"
        yield count


def test_two_replicas_train_through_kills(tmp_path, gpus):
    ran = train_through_faults(tmp_path, ["kill", "nan"])
    assert (DETOUR in logs_of(ran)) == (gpus == 1)


def test_exact_mode_ends_as_if_nothing_had_happened(tmp_path):
    exact = ("--exact", "--microbatches", 3)
    ran = train_through_faults(tmp_path, ["kill"], *exact)
    assert ran.digest == clean_digest(tmp_path, ran.summary["steps"], *exact, *QUICK)


def test_buckets_that_are_reduced_during_backward_give_the_same_bits():
    run(sys.executable, PROGRAMS / "overlap.py", "cuda", env={})


def test_process_group_nccl(gpus):
    said = run(sys.executable, PROGRAMS / "process_groups.py", env={}).stderr
    assert (DETOUR in said) == (gpus == 1)


@pytest.mark.parametrize("where", [{}, APART], ids=["one host", "apart"])
def test_rdma_on_tensors(where):
    run(sys.executable, PROGRAMS / "buffers.py", "cuda", env=where)


def test_diloco_saves_resumes_and_exports(tmp_path, gpus):
    """Each replica is sharded if there are GPUs for that."""
    flags = ("--replicas", 2, "--procs", min(gpus, 2), "--sync", "diloco", "--quantize", *QUICK)
    first = train(tmp_path / "run", *flags, "--sync-every", 4, "--steps", 8).summary["eval_loss"]
    resumed = train(tmp_path / "run", "--resume", "--steps", 40)
    assert resumed.digest and resumed.summary["eval_loss"] < first
