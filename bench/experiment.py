"""What the experiments share: a run under faults, one without, and the verdict on their events."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import experiment_plot
from report import Row, show
from training import Run

FAULTS = 30
LOSS_TOLERANCE = 0.02
DILOCO = ("--sync", "diloco", "--sync-every", 20)
REAL_SIZES = ("--model", "llama3-8b", "--procs", 8, "--gpus", 8, "--join-timeout", "30m")
# With many replicas to a core, any step may take long.
SHRUNKEN = (
    *("--model", "tiny", "--procs", 1, "--gpus", 0, "--lr", 1e-3),
    *("--hang-timeout", "10m", "--host-timeout", "10m"),
)
_Bed = TypeVar("_Bed")
# Takes the folder and the flags for `danaus train`, and gives the exit status.
_Way = Callable[[Path, list[str]], int]

sys.path += [str(Path(__file__).parents[1] / "tests" / name) for name in ("clusters", "python")]


@dataclass(frozen=True)
class Fault:
    t: float
    replica: int


class Ended(Exception):
    """The run ended while it was awaited."""


def until(run: Run, condition: Callable[[], object]) -> None:
    while not condition():
        if run.process.poll() is not None:
            raise Ended
        time.sleep(0.1)


def main(description: str | None, name: str, on_cluster: _Way, in_bed: _Way) -> int:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Other flags go to `danaus train`, in both runs.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--cluster",
        action="store_true",
        help="use the real scheduler and Llama 3 8B, not a test bed and a tiny model",
    )
    default = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    parser.add_argument("--out", type=Path, default=default, help="a folder that all hosts see")
    ours, flags = parser.parse_known_args()
    ours.out = ours.out.absolute()
    try:
        ours.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {ours.out}: {error.strerror}")
    try:
        return (on_cluster if ours.cluster else in_bed)(ours.out, flags)
    except KeyboardInterrupt:
        return 130


def bed_or_exit(make: Callable[[], _Bed]) -> _Bed:
    from network import Unavailable

    try:
        return make()
    except Unavailable as reason:
        sys.exit(f"this machine cannot host the test bed: {reason}")


def start_in_bed(
    within: Callable[[list[str]], list[str]], out: Path, flags: Sequence[object]
) -> subprocess.Popen[bytes]:
    """This same experiment, for which the bed is a real cluster."""
    words = [sys.executable, os.path.abspath(sys.argv[0]), "--cluster", "--out", out, *flags]
    return subprocess.Popen(
        within(list(map(str, words))), env=os.environ | {"OMP_NUM_THREADS": "1"}
    )


def train(out: Path, flags: Sequence[object], harass: Callable[[Run], None] | None = None) -> Run:
    """Runs to the end. `harass` makes the faults that the run does not inject itself."""
    log = out.with_suffix(".log")
    print(f"Training in {out}; its output is in {log.name}", flush=True)
    command = [sys.executable, "-m", "danaus", "train", *map(str, flags), "--out", str(out)]
    with log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as process:
        run = Run(process, out, log)
        try:
            if harass:
                harass(run)
            process.wait()
        except Ended:
            pass
        except KeyboardInterrupt:
            process.wait()  # It has had the same Ctrl-C, and is giving its hosts back.
            raise
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(f"danaus train ended with status {process.returncode}:\n{log.read_text()[-2000:]}")
    return run


def rounds_lost(run: Run, faults: Sequence[Fault], replicas: int) -> Counter[Fault | None]:
    """Each commit that lacks a replica is charged to its latest fault, or to None."""
    lost = Counter[Fault | None]()
    for commit in run.events("commit"):
        for replica in set(range(replicas)) - set(commit["replicas"]):
            earlier = [f for f in faults if f.replica == replica and f.t <= commit["t"]]
            lost[max(earlier, key=lambda fault: fault.t, default=None)] += 1
    return lost


def judge(faulty: Run, calm: Run, faults: Sequence[Fault]) -> Iterator[Row]:
    ours, theirs = faulty.summary(), calm.summary()
    replicas = len(theirs["weights_sha256"])
    starts = [
        e for e in faulty.events("proc_started") if (e["role"], e.get("rank")) == ("trainer", 0)
    ]
    restarts = len(starts) - replicas
    yield Row(
        "Faults, and the restarts of single replicas",
        f"{len(faults)} and {restarts}",
        f"at least {FAULTS}; one restart each",
        FAULTS <= len(faults) == restarts,
    )
    rollbacks = len(faulty.events("rollback"))
    yield Row("Full restarts", str(rollbacks), "none", not rollbacks)

    lost = rounds_lost(faulty, faults, replicas)
    stray = lost.pop(None, 0)
    yield Row(
        "Rounds that a fault costs its replica",
        f"{max(lost.values(), default=0)} at most, {lost.total()} in all"
        + f"; {stray} lost with no fault" * bool(stray),
        "at most 1",
        not stray and all(count == 1 for count in lost.values()),
    )
    gap = ours["eval_loss"] / theirs["eval_loss"] - 1
    yield Row(
        "`eval_loss`, with faults and without",
        f"{ours['eval_loss']:.4f} and {theirs['eval_loss']:.4f} ({gap:+.2%})",
        f"within {LOSS_TOLERANCE:.0%}",
        abs(gap) <= LOSS_TOLERANCE,
    )
    digests = ours["weights_sha256"].values()
    yield Row(
        "Replicas that finish, and their different weights",
        f"{len(digests)} and {len(set(digests))}",
        f"{replicas} and 1",
        (len(digests), len(set(digests))) == (replicas, 1),
    )
    active = [len(quorum["replicas"]) for quorum in faulty.events("quorum")]
    yield Row("Active replicas", f"{min(active)} to {max(active)}")
    yield Row("Tokens, of those with no faults", f"{ours['tokens'] / theirs['tokens']:.1%}")


def conclude(title: str, faulty: Run, calm: Run, faults: Sequence[Fault], *more: Row) -> int:
    """Prints the verdict and draws the plot. Gives the exit status."""
    rows = [*judge(faulty, calm, faults), *more]
    show(rows)
    folder = faulty.out.parent
    (folder / "faults.json").write_text(json.dumps([vars(fault) for fault in faults]))
    plot = experiment_plot.draw(title, faulty, calm, [fault.t for fault in faults])
    (folder / "plot.svg").write_text(plot)
    print(f"Plot: {folder / 'plot.svg'}\nDetails: danaus report {faulty.out} {calm.out}")
    return int(any(row.met is False for row in rows))
