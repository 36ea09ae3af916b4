"""The objects that make a mesh of pods: a StatefulSet, its headless Service, and a Secret."""

from __future__ import annotations

import base64
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from danaus.job._key import VARIABLE, Key

Json = dict[str, Any]

BOOTSTRAP_SCRIPT = (
    "import sys; from danaus.job._worker import main; main(['--bind=any', *sys.argv[1:]])"
)
RANK_LABEL = "apps.kubernetes.io/pod-index"

_KEY_FOLDER = "/var/run/secrets/danaus"
# The key is readable by any user of the one container that mounts it: the image picks that user.
_KEY_MODE = 0o444


def literal(text: str) -> str:
    """In a command or a variable's value, Kubernetes expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")


def plain_template(image: str, resources: Mapping[str, object] | None) -> Json:
    container: Json = {
        "name": "worker",
        "image": image,
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if resources:
        amounts = {name: str(amount) for name, amount in resources.items()}
        container["resources"] = {"requests": amounts, "limits": dict(amounts)}
    # NCCL and data loaders need more than the 64 MiB that a container gets.
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    spec = {"containers": [container], "volumes": volumes, "automountServiceAccountToken": False}
    return {"spec": spec}


def worker_of(template: Json) -> Json:
    """The container named worker, or else the first."""
    spec = template.get("spec") if isinstance(template, dict) else None
    containers = spec.get("containers") if isinstance(spec, dict) else None
    if not isinstance(containers, list) or not containers or not isinstance(containers[0], dict):
        raise ValueError("a pod template needs a list of containers, in spec.containers")
    named = [each for each in containers if each.get("name") == "worker"]
    worker: Json = (named or containers)[0]
    return worker


def command(python: str, *arguments: str) -> list[str]:
    return [literal(word) for word in (python, "-P", "-c", BOOTSTRAP_SCRIPT, *arguments)]


@dataclass(frozen=True)
class Blueprint:
    size: int
    port: int
    template: Json
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    def _metadata(self, name: str, owner: Json | None) -> Json:
        return {
            "name": name,
            "labels": self.labels | selector(name),
            "annotations": self.annotations,
            "ownerReferences": [owner] if owner else [],
        }

    def service(self, name: str, owner: Json | None) -> Json:
        spec = {
            "clusterIP": "None",
            "selector": selector(name),
            "publishNotReadyAddresses": True,
            "ports": [{"name": "worker", "port": self.port}],
        }
        return {"metadata": self._metadata(name, owner), "spec": spec}

    def secret(self, name: str, owner: Json, key: Key) -> Json:
        data = {"key": base64.b64encode(key.content).decode()}
        return {"metadata": self._metadata(name, owner), "immutable": True, "data": data}

    def stateful_set(self, name: str, owner: Json) -> Json:
        spec = {
            "replicas": self.size,
            "serviceName": name,
            "podManagementPolicy": "Parallel",
            # A change to the template must not restart the workers that run.
            "updateStrategy": {"type": "OnDelete"},
            "selector": {"matchLabels": selector(name)},
            "template": self._pod(name),
        }
        return {"metadata": self._metadata(name, owner), "spec": spec}

    def _pod(self, name: str) -> Json:
        pod = copy.deepcopy(self.template)
        given, spec, worker = pod.get("metadata") or {}, pod["spec"], worker_of(pod)
        pod["metadata"] = {
            "labels": self.labels | given.get("labels", {}) | selector(name),
            "annotations": self.annotations | given.get("annotations", {}),
        }
        secret = {"secretName": name, "defaultMode": _KEY_MODE}
        spec.setdefault("volumes", []).append({"name": "danaus-key", "secret": secret})
        if len(spec["containers"]) == 1 and not spec.get("hostPID"):
            # As process 1, a worker would have to reap orphans, and could not be killed.
            spec.setdefault("shareProcessNamespace", True)
        mount = {"name": "danaus-key", "mountPath": _KEY_FOLDER, "readOnly": True}
        worker.setdefault("volumeMounts", []).append(mount)
        ours: list[Json] = [
            {"name": "MONARCH_PORT", "value": str(self.port)},
            {"name": VARIABLE, "value": f"{_KEY_FOLDER}/key"},
            {"name": "DANAUS_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ]
        names = {variable["name"] for variable in ours}
        worker["env"] = ours + [each for each in worker.get("env", []) if each["name"] not in names]
        if not (worker.get("command") or worker.get("args")):
            worker["command"] = command("python")
        worker.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        probe = {"tcpSocket": {"port": self.port}, "periodSeconds": 1, "failureThreshold": 1800}
        worker.setdefault("startupProbe", probe)
        return pod

    def avoiding(self, nodes: Sequence[str]) -> Json:
        """A patch, after which new pods go to those nodes only if there is no other."""
        field = "preferredDuringSchedulingIgnoredDuringExecution"
        given = self.template["spec"].get("affinity", {}).get("nodeAffinity", {}).get(field, [])
        others = [{"key": "metadata.name", "operator": "NotIn", "values": [n]} for n in nodes]
        terms = [*given, {"weight": 100, "preference": {"matchFields": others}}]
        return {"spec": {"template": {"spec": {"affinity": {"nodeAffinity": {field: terms}}}}}}


def selector(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "danaus-worker", "app.kubernetes.io/instance": name}


def reference(kind: str, name: str, uid: str) -> Json:
    return {"apiVersion": "v1", "kind": kind, "name": name, "uid": uid}
