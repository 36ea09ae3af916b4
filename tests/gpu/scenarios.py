"""Runs that a stand-in and a real GPU both face."""

from running import ENDLESS, QUICK, Run

DETOUR = "GPU tensors go through the host"


def train_through_faults(folder, kinds, *flags, env=None):
    """Two replicas meet each kind of fault once, and then end with equal weights."""
    faults = ("--fault", ",".join(kinds), "--fault-every", "50ms", "--max-faults", len(kinds))
    flags = ("--replicas", 2, *ENDLESS, *QUICK, *faults, *flags)
    with Run(folder / "faulty", *flags, env=env) as run:
        run.until(lambda: len(run.of("fault_injected")) == len(kinds), "all the faults")
        for fault in run.of("fault_injected"):
            run.wait_for_failure_after(fault)
        run.wait_for_commit([0, 1])
        run.interrupt()
        run.finish(130)
    assert len(run.summary["weights_sha256"]) == 2 and run.digest
    assert len(run.of("proc_failed")) == len(kinds) and run.of("heal")
    return run


def logs_of(run):
    return "".join(path.read_text() for path in (run.out / "logs").iterdir())
