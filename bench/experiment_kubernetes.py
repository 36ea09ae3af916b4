"""32 replicas on Kubernetes under DiLoCo, whose pods are deleted two at a time."""

import itertools
import random
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import experiment
from danaus.job._kube_api import Api, KubeConfig, default_namespace
from experiment import DILOCO, FAULTS, Fault, until
from training import Run

AT_ONCE = 2
FLAGS = ("--on", "kubernetes", "--replicas", 32, "--steps", 2000, *DILOCO, *experiment.REAL_SIZES)
SPARES = ("--spares", 2 * AT_ONCE)
IN_BED = (*experiment.SHRUNKEN, "--steps", 520, "--batch-size", 1, "--seq-len", 128)
# A little more than a pod needs to load the trainer's libraries.
START_CPU_SECONDS = 9


class Deleter:
    """It waits for spares, since a new pod may take more than a round to start."""

    def __init__(self, flags: list[str]) -> None:
        self.faults: list[Fault] = []
        self._random = random.Random(0)
        options = dict(word.removeprefix("--on-option=").partition("=")[::2] for word in flags)
        path = options.get("kubeconfig")
        kubeconfig = KubeConfig.from_path(path) if path else None
        self._api = Api(options.get("namespace") or default_namespace(kubeconfig), kubeconfig)

    def __call__(self, run: Run) -> None:
        while len(self.faults) < FAULTS:
            until(run, lambda: self._is_ready(run))
            ends = [run.events("quorum")[0], *run.events("commit")]
            # At any time in a round, as far as the shortest so far tells.
            shortest = min(b["t"] - a["t"] for a, b in itertools.pairwise(ends))
            time.sleep(max(0, ends[-1]["t"] + self._random.random() * shortest - time.time()))
            pods = {e["replica"]: e["host"] for e in run.events("proc_started") if "rank" in e}
            for replica in self._random.sample(sorted(pods), AT_ONCE):
                self.faults.append(Fault(time.time(), replica))
                self._delete(pods[replica], with_grace=len(self.faults) % 2 == 0)

    def _is_ready(self, run: Run) -> bool:
        """All replicas are back, and there are spares."""
        is_whole = bool(run.events("commit")) and len(run.events("heal")) >= len(self.faults)
        spares = len(run.events("spare_ready")) - len(run.events("replica_moved"))
        return is_whole and spares >= AT_ONCE

    def _delete(self, name: str, with_grace: bool) -> None:
        """As `kubectl delete pod`, or that with `--force`."""
        if with_grace:
            self._api.delete("pod", name)
        else:
            self._api.evict(*self._api.find("pod", field_selector=f"metadata.name={name}"))


def on_cluster(out: Path, flags: list[str]) -> int:
    deleter = Deleter(flags)
    faulty = experiment.train(out / "faults", [*FLAGS, *SPARES, *flags], deleter)
    calm = experiment.train(out / "no-faults", [*FLAGS, *flags])
    title = "Kubernetes, DiLoCo every 20 steps: pods deleted two at a time"
    return experiment.conclude(title, faulty, calm, deleter.faults)


def in_bed(out: Path, flags: list[str]) -> int:
    from kubernetes_bed import IMAGE, KubernetesBed

    options = (f"--on-option=image={IMAGE}", f"--on-option=volume={out}")
    with closing(experiment.bed_or_exit(KubernetesBed)) as bed:
        process = experiment.start_in_bed(bed.command, out, [*IN_BED, *options, *flags])
        while process.returncode is None:
            bed.favour_newcomers(START_CPU_SECONDS)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        return process.returncode


if __name__ == "__main__":
    sys.exit(experiment.main(__doc__, "kubernetes", on_cluster, in_bed))
