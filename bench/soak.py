"""Trains under faults of every kind for half an hour, then checks the bits and looks for leaks."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from danaus.replicas.faults import KINDS
from report import Row, show

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

from running import ENDLESS, Run, clean_digest

EXACT = ("--exact", "--microbatches", 4, "--batch-size", 2, "--seq-len", 64)
SAMPLE_EVERY = 5
FLAT = 1.1
_RESIDENT = ("RssAnon:", "RssShmem:")


class Use(NamedTuple):
    mebibytes: float
    descriptors: float


def use_of(pid: int) -> Use | None:
    """All that it has resident, shared or not, but for files. None if it is gone."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        sizes = [int(line.split()[1]) for line in lines if line.startswith(_RESIDENT)]
        if sizes:
            return Use(sum(sizes) / 1024, len(os.listdir(f"/proc/{pid}/fd")))
    return None


def watch(run: Run, minutes: float) -> dict[str, list[Use]]:
    """The uses of each role's processes, and of all processes together, in order of time."""
    samples: dict[str, list[Use]] = defaultdict(list)
    run.wait_for("commit")
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end and run.process.poll() is None:
        pids = run.process.pid, *(member.pid for member in run.family())
        alive = {pid: use for pid in pids if (use := use_of(pid))}
        # Workers and templates have no role, and an abandoned process would show only here.
        samples["whole run"].append(Use(*map(sum, zip(*alive.values(), strict=True))))
        for pid, role in {e["pid"]: e["role"] for e in run.of("proc_started")}.items():
            if pid in alive:
                samples[f"median {role}"].append(alive[pid])
        time.sleep(SAMPLE_EVERY)
    return samples


def flatness(role: str, samples: list[Use]) -> Row:
    """Compares the second fifth of the soak with the last."""
    fifth = max(len(samples) // 5, 1)
    early, late = (
        Use(*map(statistics.median, zip(*part, strict=True)))
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    return Row(
        f"Memory and descriptors of the {role}",
        f"{early.mebibytes:.1f} MiB, then {late.mebibytes:.1f}; "
        f"{early.descriptors:.0f} descriptors, then {late.descriptors:.0f}",
        "flat",
        late.mebibytes <= FLAT * early.mebibytes + 1
        and late.descriptors <= FLAT * early.descriptors + 2,
    )


def soak(minutes: float, folder: Path) -> Iterator[Row]:
    faults = ("--fault", ",".join(KINDS), "--fault-every", "2s", "--hang-timeout", "2s")
    with Run(folder / "soak", *ENDLESS, *EXACT, *faults, "--checkpoint-every", 500) as run:
        samples = watch(run, minutes)
        run.interrupt()
        run.finish(130)
    run.check_committed_once()
    steps, kinds = run.summary["steps"], Counter(f["kind"] for f in run.of("fault_injected"))
    yield Row(
        f"Faults in {minutes:g} minutes and {steps:,} steps",
        f"{kinds.total()}: {', '.join(f'{n} {kind}' for kind, n in kinds.most_common())}; "
        f"{len(run.of('rollback'))} rollbacks",
    )
    for role, uses in samples.items():
        yield flatness(role, uses)
    clean = clean_digest(folder, steps, *EXACT, "--hang-timeout", "10m")
    figures = f"{run.digest[:16]}; one replica with no faults {clean[:16]}"
    yield Row("Digest of the weights", figures, "the same", run.digest == clean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--out", type=Path, help="a new folder, to keep the runs in")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="danaus-soak-") as temporary:
        if flags.out:
            flags.out.mkdir(parents=True)
        missed = False
        for row in soak(flags.minutes, flags.out or Path(temporary)):
            show([row])
            missed |= row.met is False
    sys.exit(missed)


if __name__ == "__main__":
    main()
