"""16 replicas on Slurm under DiLoCo, with a `comms` fault in each round and half lost at once."""

import random
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import experiment
from danaus.replicas import requests
from experiment import DILOCO, FAULTS, Fault, until
from report import Row
from training import Run

REPLICAS = 16
FLAGS = ("--on", "slurm", "--replicas", REPLICAS, "--steps", 720, *DILOCO, *experiment.REAL_SIZES)
# One more, which the loss of half the replicas overtakes.
COMMS = ("--fault", "comms", "--fault-every", "100ms", "--max-faults", FAULTS + 1)
IN_BED = (*experiment.SHRUNKEN, "--batch-size", 2, "--seq-len", 128)


def kill_half(run: Run) -> None:
    """Halfway through the faults. That round's victim is among them, so just half are left."""
    until(run, lambda: len(run.events("fault_injected")) > FAULTS // 2)
    quorums = partial(run.events, "quorum")
    until(run, lambda: quorums()[-1]["replicas"] == quorums()[0]["replicas"])
    victim = run.events("fault_injected")[-1]["replica"]
    lives = {e["replica"]: e["incarnation"] for e in run.events("proc_started") if "rank" in e}
    others = random.Random(0).sample(sorted(lives.keys() - {victim}), len(lives) // 2 - 1)
    for replica in (victim, *others):
        requests.ask_to_kill(run.out, replica, lives[replica])


def faults_of(run: Run) -> list[Fault]:
    """A life ends only once, by the last fault that struck it."""
    starts = [event for event in run.events("proc_started") if event.get("rank") == 0]
    by_life = {}
    for event in run.events("fault_injected"):
        replica = event["replica"]
        life = sum(start["replica"] == replica and start["t"] < event["t"] for start in starts)
        by_life[replica, life] = Fault(event["t"], replica)
    return list(by_life.values())


def recovery(run: Run) -> Row:
    everyone = len(run.events("quorum")[0]["replicas"])
    smallest = min(run.events("quorum"), key=lambda quorum: len(quorum["replicas"]))
    lost = everyone - len(smallest["replicas"])
    later = [event for event in run.events("quorum") if event["t"] > smallest["t"]]
    back = [event["t"] - smallest["t"] for event in later if len(event["replicas"]) == everyone]
    return Row(
        "Replicas lost at once",
        f"{lost}; " + (f"all active again after {back[0]:.1f} s" if back else "never all back"),
        f"{everyone // 2}, and all back",
        lost >= everyone // 2 and bool(back),
    )


def on_cluster(out: Path, flags: list[str]) -> int:
    faulty = experiment.train(out / "faults", [*FLAGS, *COMMS, *flags], kill_half)
    calm = experiment.train(out / "no-faults", [*FLAGS, *flags])
    title = "Slurm, DiLoCo every 20 steps: a comms fault in each round, and half lost at once"
    return experiment.conclude(title, faulty, calm, faults_of(faulty), recovery(faulty))


def in_bed(out: Path, flags: list[str]) -> int:
    from slurm_bed import SlurmBed

    with closing(experiment.bed_or_exit(lambda: SlurmBed(REPLICAS))) as bed:
        return experiment.start_in_bed(bed.command, out, [*IN_BED, *flags]).wait()


if __name__ == "__main__":
    sys.exit(experiment.main(__doc__, "slurm", on_cluster, in_bed))
