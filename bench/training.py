"""Starts a training run on Danaus or on a baseline, follows its events, and kills its processes."""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from danaus.train.presets import PRESETS

REPLICAS = 4
ENDLESS = 10**6
_BENCH = Path(__file__).resolve().parent
_PATIENCE = 300
_Found = TypeVar("_Found")


@dataclass
class Commit:
    t: float
    tokens: int
    replicas: set[int]


@dataclass(frozen=True)
class Kill:
    t: float
    replica: int


class Run:
    def __init__(self, process: subprocess.Popen, out: Path, log: Path) -> None:
        self.process, self.out, self._log = process, out, log
        self._offset = 0
        self._events: list[dict[str, Any]] = []
        self._random = random.Random(0)
        self._killed: set[int] = set()
        self._paused: list[psutil.Process] = []

    def events(self, kind: str) -> list[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), (self.out / "events.jsonl").open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
            self._offset += sum(map(len, lines))
            self._events += map(json.loads, lines)
        return [event for event in self._events if event["event"] == kind]

    def commits(self, after: float = 0) -> list[Commit]:
        """Each step once: torchft's replicas each report it, and torchrun does some again."""
        steps: dict[int, Commit] = {}
        for event in self.events("commit"):
            commit = steps.setdefault(event["step"], Commit(event["t"], event["tokens"], set()))
            commit.replicas.update(event["replicas"])
        return [commit for commit in steps.values() if commit.t > after]

    def wait(self, find: Callable[[], _Found | None]) -> _Found:
        deadline = time.monotonic() + _PATIENCE
        while not (found := find()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the run ended or stalled:\n{self._log.read_text()[-4000:]}")
            time.sleep(0.1)
        return found

    def settle(self, count: int = 3) -> Commit:
        """Waits for `count` more commits by all replicas, and gives the last."""
        now = time.time()

        def full() -> list[Commit]:
            return [c for c in self.commits(now) if len(c.replicas) == REPLICAS][count - 1 :]

        return self.wait(full)[0]

    def steady(self, seconds: float, settle: int = 3) -> list[Commit]:
        """The commits of a stretch with no faults."""
        first = self.settle(settle)
        time.sleep(seconds)
        return [first, *self.wait(lambda: self.commits(first.t))]

    def pause(self) -> None:
        """Stops all of the run's processes, so that another run has the machine."""
        root = psutil.Process(self.process.pid)
        self._paused = [root, *root.children(recursive=True)]
        for member in self._paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.suspend()

    def resume(self) -> None:
        while self._paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._paused.pop().resume()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def pids(self, role: str) -> dict[int | None, int]:
        """The newest process of each replica, unless it was killed."""
        started = self.events("proc_started")
        newest = {e.get("replica"): e["pid"] for e in started if e["role"] == role}
        return {replica: pid for replica, pid in newest.items() if pid not in self._killed}

    def kill(self, pid: int) -> float:
        """Sends SIGKILL to one of this run's processes, and gives the time."""
        victim = psutil.Process(pid)
        if self.process.pid not in [parent.pid for parent in victim.parents()]:
            raise psutil.NoSuchProcess(pid)
        self._killed.add(pid)
        now = time.time()
        victim.kill()
        return now

    def kill_a_trainer(self) -> Kill | None:
        """Kills one that is training, unless it would be the last to hold the state."""
        born = {event["pid"]: event["t"] for event in self.events("proc_started")}
        pids = self.pids("trainer")
        recent = self.commits()[-2:]
        training = [
            replica
            for replica, pid in sorted(pids.items())
            if any(replica in commit.replicas and commit.t > born[pid] for commit in recent)
        ]
        if len(training) < 2:
            return None
        replica = self._random.choice(training)
        try:
            return Kill(self.kill(pids[replica]), replica)
        except psutil.NoSuchProcess:
            return None

    def summary(self) -> dict[str, Any]:
        """Waits for a run of Danaus to end."""
        if self.process.wait(_PATIENCE):
            raise RuntimeError(f"the run failed:\n{self._log.read_text()[-4000:]}")
        return json.loads((self.out / "summary.json").read_text())


def gaps(commits: list[Commit]) -> list[float]:
    return [later.t - earlier.t for earlier, later in itertools.pairwise(commits)]


def median_step(commits: list[Commit]) -> float:
    return statistics.median(gaps(commits))


def tokens_a_second(*stretches: list[Commit]) -> float:
    tokens = sum(commit.tokens for stretch in stretches for commit in stretch[1:])
    return tokens / sum(stretch[-1].t - stretch[0].t for stretch in stretches)


def danaus(*flags: object, steps: int = ENDLESS) -> contextlib.AbstractContextManager[Run]:
    command = [sys.executable, "-m", "danaus", "train", "--replicas", REPLICAS, "--steps", steps]
    return _started(lambda out: [*command, *flags, "--out", out])


def torchrun(model: str, checkpoint_every: int = 0) -> contextlib.AbstractContextManager[Run]:
    command = ["torchrun", "--standalone", f"--nproc-per-node={REPLICAS}", "--max-restarts=1000"]
    script = _BENCH / "plain_ddp.py"
    return _started(lambda out: _as_peer(out, model, *command, script, out, checkpoint_every))


def torchft(model: str) -> contextlib.AbstractContextManager[Run]:
    script = _BENCH / "torchft_loop.py"
    return _started(lambda out: _as_peer(out, model, "python", script, out, REPLICAS))


def torchfts_loop_on_danaus(model: str) -> contextlib.AbstractContextManager[Run]:
    command = [sys.executable, "-m", "danaus", "run", "--compat", _BENCH / "torchft_loop.py"]
    return _started(lambda out: _with_preset(out, model, *command, out, REPLICAS))


def _as_peer(out: Path, model: str, *command: object) -> list[object]:
    return _with_preset(out, model, _BENCH.parent / "scripts/peer-env", "torchft", *command)


def _with_preset(out: Path, model: str, *command: object) -> list[object]:
    out.mkdir()
    (out / "preset.json").write_text(json.dumps(dataclasses.asdict(PRESETS[model])))
    return list(command)


@contextlib.contextmanager
def _started(command: Callable[[Path], list[object]]) -> Iterator[Run]:
    threads = max(1, len(os.sched_getaffinity(0)) // REPLICAS)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory(prefix="danaus-bench-") as folder:
        out, log = Path(folder, "run"), Path(folder, "log")
        with log.open("w") as sink:
            arguments = list(map(str, command(out)))
            process = subprocess.Popen(arguments, stdout=sink, stderr=sink, env=environment)
        try:
            yield Run(process, out, log)
        finally:
            _end(process)


def _end(process: subprocess.Popen) -> None:
    if process.poll() is not None:
        return
    root = psutil.Process(process.pid)
    # A launcher that could run would restart what is killed.
    root.suspend()
    family = [root, *root.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    psutil.wait_procs(family[1:], timeout=2)
