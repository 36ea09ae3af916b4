"""`danaus train` on pretended GPUs: Danaus's own paths, with torch's kernels on the CPU."""

import sys

from rigging import PROGRAMS, rigged, run
from running import QUICK, clean_digest
from scenarios import DETOUR, logs_of, train_through_faults


def pretending(version, folder, **more):
    return rigged(version, folder, PYTHONPATH=str(PROGRAMS / "pretence"), **more)


def test_the_library_carries_the_gradients_through_a_kill_and_a_nan(tmp_path):
    ran = train_through_faults(tmp_path, ["kill", "nan"], env=pretending("hip-7", tmp_path))
    assert DETOUR not in logs_of(ran)
    assert all(event["blocks"] for event in ran.of("pinned")) and ran.of("pinned")
    # Nothing but cards went through the host.
    assert all(e["bytes_sent"] < 10**4 * ran.summary["steps"] + 10**5 for e in ran.of("traffic"))


def test_exact_mode_has_the_bits_of_the_host(tmp_path):
    exact = ("--exact", "--microbatches", 3)
    ran = train_through_faults(tmp_path, ["kill"], *exact, env=pretending("cuda-13", tmp_path))
    assert ran.digest == clean_digest(tmp_path, ran.summary["steps"], *exact, *QUICK)


def test_diloco_on_one_shared_gpu(tmp_path):
    env = pretending("cuda-13", tmp_path, STANDIN_GPUS="1")
    flags = ("--sync", "diloco", "--sync-every", 4, "--fragments", 2)
    ran = train_through_faults(tmp_path, ["kill"], *flags, env=env)
    assert f"{DETOUR}: members 0 and 1 share a GPU" in logs_of(ran)


def test_the_hardwares_check_of_overlap_holds_on_the_cpu(tmp_path):
    run(
        sys.executable,
        PROGRAMS / "overlap.py",
        "cpu",
        env={"DANAUS_KEY_FILE": str(tmp_path / "key")},
    )


def test_process_group_nccl(tmp_path):
    program = PROGRAMS / "process_groups.py"
    assert (
        DETOUR not in run(sys.executable, program, "pretend", env=rigged("hip-7", tmp_path)).stderr
    )
    # One meeting of the stand-in's ranks for each membership.
    assert len({path.name for path in tmp_path.iterdir()} - {"key"}) == 2
