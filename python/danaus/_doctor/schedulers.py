"""Slurm, Kubernetes and SkyPilot. Only one that the user has set up is asked anything."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata

from danaus._doctor import Finding
from danaus._gpu import survey


def examine(timeout: float) -> Iterator[Finding]:
    yield _slurm(timeout)
    yield _kubernetes(timeout)
    yield _skypilot()


def _slurm(timeout: float) -> Finding:
    if not shutil.which("sinfo"):
        return Finding("slurm", "absent", "sinfo is not on PATH")
    advice = "See scontrol ping, and that SLURM_CONF and munge are right on this host."
    try:
        done = subprocess.run(
            ["sinfo", "--noheader", "--Node", "--format=%N"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return Finding("slurm", "failed", f"sinfo gave no answer in {timeout:g} s", advice)
    except OSError as error:
        return Finding("slurm", "failed", f"sinfo: {error.strerror}", advice)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        return Finding("slurm", "failed", last_words or "sinfo failed", advice)
    nodes = len(set(done.stdout.split()))
    return Finding("slurm", "ok", f"{nodes} nodes", facts={"nodes": nodes})


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _has_kubeconfig() -> bool:
    paths = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)


def _kubernetes(timeout: float) -> Finding:
    if not (_has_kubeconfig() or os.environ.get("KUBERNETES_SERVICE_HOST")):
        return Finding("kubernetes", "absent", "there is no kubeconfig, and this is not a pod")
    if not _version("kubernetes"):
        advice = "pip install 'danaus[kubernetes]'"
        return Finding("kubernetes", "warning", "its client is not installed", advice)
    told = survey.ask(__name__, {}, timeout)
    if "version" in told:
        return Finding("kubernetes", "ok", f"server {told['version']}", facts=told)
    advice = "See that kubectl version works with the same KUBECONFIG."
    return Finding("kubernetes", "failed", told.get("refusal") or told["ended"], advice)


def _ask_kubernetes() -> None:
    """In a process of its own, since a kubeconfig may run a program that never ends."""
    from kubernetes import client, config

    try:
        (config.load_kube_config if _has_kubeconfig() else config.load_incluster_config)()
        survey.tell(version=client.VersionApi().get_code().git_version)
    except Exception as error:
        survey.tell(refusal=" ".join(str(error).split())[:300] or type(error).__name__)


def _skypilot() -> Finding:
    """Trying it would start its server, and call every cloud."""
    if not (version := _version("skypilot") or _version("skypilot-nightly")):
        return Finding("skypilot", "absent", "it is not installed")
    detail = f"version {version}; sky check tries its clouds"
    return Finding("skypilot", "ok", detail, facts={"version": version})


if __name__ == "__main__":
    _ask_kubernetes()
