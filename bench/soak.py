"""Trains under faults of every kind for half an hour, then checks the bits and looks for leaks."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from danaus.replicas.faults import KINDS
from report import Row, show

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

from running import ENDLESS, Run, clean_digest

EXACT = ("--exact", "--microbatches", 4, "--batch-size", 2, "--seq-len", 64)
SAMPLE_EVERY = 5
FLAT = 1.1


@dataclass(frozen=True)
class Use:
    mebibytes: float
    descriptors: int


def use_of(processes: list[psutil.Process]) -> Use:
    """Memory that is private or shared counts by its share, but that of files not at all."""
    kibibytes = descriptors = 0
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            wanted = [line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:"))]
            kibibytes += sum(int(line.split()[1]) for line in wanted)
            descriptors += process.num_fds()
    return Use(kibibytes / 1024, descriptors)


def watch(run: Run, minutes: float) -> dict[str, list[Use]]:
    """Samples while all replicas train, so that each sample counts the same processes."""
    controller = psutil.Process(run.process.pid)
    samples: dict[str, list[Use]] = {"all processes": [], "the controller": []}
    run.wait_for("commit")
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        run.wait_for_commit(range(4))
        samples["all processes"].append(use_of([controller, *run.family()]))
        samples["the controller"].append(use_of([controller]))
        time.sleep(SAMPLE_EVERY)
    return samples


def flatness(whose: str, samples: list[Use]) -> Iterator[Row]:
    fifth = max(len(samples) // 5, 1)
    for field, name in (("mebibytes", "MiB of memory"), ("descriptors", "Descriptors")):
        early, late = (
            statistics.median(getattr(sample, field) for sample in part)
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        figures = f"{early:,.0f} in the second fifth, {late:,.0f} in the last"
        yield Row(f"{name} of {whose}", figures, "flat", late <= FLAT * early)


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
    for whose, uses in samples.items():
        yield from flatness(whose, uses)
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
        rows = list(soak(flags.minutes, flags.out or Path(temporary)))
    show(rows)
    sys.exit(any(row.met is False for row in rows))


if __name__ == "__main__":
    main()
