"""Runs `danaus train` and `danaus launch` as users do, and reads what they leave."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil

from waiting import PATIENCE, wait_until

# Steps of a few milliseconds, and no hang found on a machine that merely stalls.
QUICK = ("--batch-size", 2, "--seq-len", 16, "--hang-timeout", "10m", "--join-timeout", "10m")
ENDLESS = ("--steps", 10**9)

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent():
    # A shell's background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # An endless run must not outlive a pytest that is killed.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Run:
    def __init__(self, out, *flags, command="train", env=None, within=list, **popen):
        self.out = out
        self._output = out.with_name(f"{out.name}.output")
        self._events, self._read = [], 0
        words = [sys.executable, "-m", "danaus", command, "--out", out, *flags]
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                within([str(word) for word in words]),
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
                start_new_session=True,
                preexec_fn=die_with_parent,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | popen,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.process.kill()
        self.process.wait()
        if kind:
            print(self.output)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def events(self):
        with contextlib.suppress(FileNotFoundError), (self.out / "events.jsonl").open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                with contextlib.suppress(ValueError):
                    self._events.append(json.loads(line))
        return self._events

    def of(self, kind, /, **fields):
        wanted = ({"event": kind} | fields).items()
        return [event for event in self.events if wanted <= event.items()]

    def until(self, condition, what="the condition"):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the run ended before {what}"
            return result

        # On many hosts, each imports torch before the first commit.
        return wait_until(holds, what, 4 * PATIENCE)

    def wait_for(self, kind, /, **fields):
        return self.until(lambda: self.of(kind, **fields), f"{kind} {fields}")[0]

    def wait_for_commit(self, replicas):
        """Waits for a commit that is made from now on, by just these replicas."""
        now = time.time()
        return self.until(
            lambda: [c for c in self.of("commit", replicas=list(replicas)) if c["t"] > now],
            f"a commit by {replicas}",
        )[0]

    def wait_for_failure_after(self, fault):
        who = {"role": "lighthouse"} if fault["replica"] is None else {"replica": fault["replica"]}
        self.until(
            lambda: any(failure["t"] >= fault["t"] for failure in self.of("proc_failed", **who)),
            f"the failure by {fault['kind']}",
        )

    def pid(self, role, **fields):
        """It waits, since what a proc does may be logged before its start is."""
        self.wait_for("proc_started", role=role, **fields)
        return self.of("proc_started", role=role, **fields)[-1]["pid"]

    def family(self):
        """The run's live processes, as handles that are safe from the reuse of a pid."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self, *pids, signal=signal.SIGKILL):
        """Signals those of `pids` that are still the run's, and gives them."""
        members = [member for member in self.family() if member.pid in pids]
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal)
        return [member.pid for member in members]

    def interrupt(self):
        """Ctrl-C, as a terminal sends it."""
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self, status=0):
        assert self.process.wait(4 * PATIENCE) == status, self.output
        return self

    @property
    def digest(self):
        (digest,) = set(self.summary["weights_sha256"].values())
        return digest

    def standing_commits(self):
        """The commits that no rollback has undone."""
        commits = []
        for event in self.events:
            if event["event"] == "commit":
                commits.append(event)
            elif event["event"] == "rollback":
                commits = [commit for commit in commits if commit["step"] <= event["step"]]
        return commits

    def check_committed_once(self, steps_per_commit=1, in_flight=0):
        """Q5. Up to `in_flight` microbatches may have been dealt, and wait for a later commit."""
        commits = self.standing_commits()
        last = self.summary["steps"]
        expected = [*range(steps_per_commit, last, steps_per_commit), last]
        assert [commit["step"] for commit in commits] == expected
        counts = Counter(number for commit in commits for number in commit["batches"])
        assert set(counts.values()) == {1}
        assert max(counts) + 1 - len(counts) <= in_flight


def train(out, *flags, status=0, **options):
    with Run(out, *flags, **options) as run:
        return run.finish(status)


def clean_digest(folder, steps, *flags):
    """The digest of one replica with no faults, stopped after `steps` of an endless run."""
    gates = folder / "clean-gates"
    gates.mkdir()
    (gates / f"pause-{steps - 1}").touch()
    with Run(folder / "clean", "--replicas", 1, *ENDLESS, *flags, env=gated(gates)) as clean:
        for step in (*range(1, steps - 1, 20), steps - 1):
            clean.wait_for("commit", step=step)
        clean.interrupt()
        clean.wait_for("stopping")
        (gates / f"pause-{steps - 1}").unlink()
        clean.finish(130)
    assert clean.summary["steps"] == steps
    return clean.digest


def is_gone(process):
    """A dying process shows as a zombie while its other threads still hold its descriptors."""
    try:
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        )
    except psutil.NoSuchProcess:
        return True


def gated(folder):
    """An environment in which files in `folder` steer the trainers: see gates/sitecustomize.py."""
    paths = os.path.join(os.path.dirname(__file__), "gates"), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "GATES": str(folder)}
