"""Replaceable hosts from Kubernetes: the pods of one StatefulSet."""

from __future__ import annotations

import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from danaus.job import _kube_objects as objects
from danaus.job._kube_api import Api, KubeConfig, Unavailable, default_namespace, is_in_pod
from danaus.job._kube_objects import Blueprint, Json
from danaus.job._kube_pods import OwnPods, Worker
from danaus.job._source import Options, Source, Wish
from danaus.job._waiting import Patience, Pending

# What a worker takes over from the pod that asks for it.
_OF_POD = ("imagePullSecrets", "securityContext", "tolerations")
_OF_CONTAINER = ("imagePullPolicy", "env", "envFrom", "securityContext")
_TOKEN_VOLUME = "kube-api-access-"


def _read_template(path: str) -> Json:
    import yaml  # It comes with the client, whose absence has a message of its own.

    try:
        # A file may begin or end with a line of dashes.
        found = [each for each in yaml.safe_load_all(Path(path).read_bytes()) if each is not None]
        if len(found) != 1:
            raise ValueError(f"it has {len(found)} documents, and must have one")
        objects.worker_of(found[0])
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ValueError(f"the template {path}: {reason}") from None
    return {name: found[0][name] for name in ("metadata", "spec") if name in found[0]}


def _template_like(pod: Json) -> Json:
    """The same image and files, but none of the pod's resources or rights."""
    ours = objects.worker_of(pod)
    template = objects.plain_template(ours["image"], None)
    spec, worker = template["spec"], objects.worker_of(template)
    spec |= {name: pod["spec"][name] for name in _OF_POD if name in pod["spec"]}
    worker |= {name: ours[name] for name in _OF_CONTAINER if name in ours}
    mounts = [
        mount
        for mount in ours.get("volumeMounts", [])
        if mount["mountPath"] != "/dev/shm"
        and not mount["name"].startswith((_TOKEN_VOLUME, "danaus-key"))
    ]
    names = {mount["name"] for mount in mounts}
    worker["volumeMounts"] += mounts
    spec["volumes"] += [each for each in pod["spec"].get("volumes", []) if each["name"] in names]
    return template


def _add_volume(template: Json, option: str) -> None:
    """`CLAIM:/path` mounts a persistent volume claim, and `/path` the nodes' own folder."""
    claim, _, path = ("", "", option) if option.startswith("/") else option.partition(":")
    if not path.startswith("/"):
        raise ValueError(f"the option volume is CLAIM:/PATH or /PATH, not {option!r}")
    volume: Json = {"hostPath": {"path": path, "type": "Directory"}}
    if claim:
        volume = {"persistentVolumeClaim": {"claimName": claim}}
    template["spec"].setdefault("volumes", []).append({"name": "danaus-shared"} | volume)
    mount = {"name": "danaus-shared", "mountPath": path}
    objects.worker_of(template).setdefault("volumeMounts", []).append(mount)


def _check_shared(template: Json, shared: Path) -> None:
    private = {each["name"] for each in template["spec"].get("volumes", []) if "emptyDir" in each}
    for mount in objects.worker_of(template).get("volumeMounts", []):
        is_shared = mount["name"] not in private and not mount.get("readOnly")
        if is_shared and shared.is_relative_to(mount["mountPath"]):
            return
    raise ValueError(
        f"the pods would not see {shared}: give the option volume=CLAIM:/PATH or volume=/PATH, "
        "for a path that holds it"
    )


class KubernetesSource(Source):
    timeout = 15 * 60.0

    def __init__(self, wish: Wish, options: Options) -> None:
        self._key = wish.key
        path = options.text("kubeconfig")
        kubeconfig = KubeConfig.from_path(path) if path else None
        home = default_namespace(kubeconfig)
        api = Api(options.text("namespace") or home, kubeconfig)
        file, image, volume, python = map(options.text, ("template", "image", "volume", "python"))
        amounts = {name: options.text(name) for name in ("cpu", "memory")}
        gpu = options.text("gpu-resource") or "nvidia.com/gpu"
        amounts[gpu] = str(wish.gpus or "")
        port = options.port(26600)
        options.finish()

        own = None
        if is_in_pod() and not kubeconfig and api.namespace == home:
            name = os.environ.get("POD_NAME") or socket.gethostname()
            own = next(iter(api.find("pod", field_selector=f"metadata.name={name}")), None)
        # With that pod, the workers go even if its guardian does too.
        self._owner = own and objects.reference("Pod", name, own["metadata"]["uid"])
        if file:
            template = _read_template(file)
        elif own:
            template = _template_like(own)
            python = python or (None if image else sys.executable)
        elif image:
            template = objects.plain_template(image, None)
        else:
            raise ValueError("kubernetes needs the option image=IMAGE or template=FILE")

        worker = objects.worker_of(template)
        worker["image"] = image or worker.get("image")
        worker["command"] = objects.command(python or "python", f"--needs={wish.shared}")
        worker.pop("args", None)
        for kind in ("requests", "limits"):
            given = {name: amount for name, amount in amounts.items() if amount}
            worker.setdefault("resources", {}).setdefault(kind, {}).update(given)
        if volume:
            _add_volume(template, volume)
        _check_shared(template, wish.shared)
        self._pods = OwnPods.planned(api, wish.name, Blueprint(wish.hosts, port, template))
        self._lock = threading.Lock()
        self._serving: dict[int, Worker] = {}
        self._given_up: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_pods": self._pods}

    def _await(self, ranks: range, patience: Patience, but: str | None = None) -> list[str]:
        workers = patience.until(lambda: self._pods.look(ranks, but))
        self._serving.update(zip(ranks, workers, strict=True))
        return [worker.address for worker in workers]

    def start(self, patience: Patience) -> list[str]:
        self._pods.create(self._key, self._owner)
        return self._await(range(self._pods.size), patience)

    def _give_up(self, pod: Json) -> Pending | None:
        api, node = self._pods.api, pod["spec"]["nodeName"]
        try:
            with self._lock:
                if node not in self._given_up:
                    avoiding = self._pods.blueprint.avoiding([*self._given_up, node])
                    api.patch("stateful_set", self._pods.name, avoiding)
                    self._given_up.append(node)
            api.evict(pod)
        except Unavailable as error:  # What took the pod may have taken an API server too.
            return Pending(str(error))
        return None

    def replace(self, place: int, patience: Patience) -> str:
        pod = self._serving[place].pod
        patience.until(lambda: self._give_up(pod))
        return self._await(range(place, place + 1), patience, pod["metadata"]["uid"])[0]

    def release(self) -> None:
        self._pods.delete()
        self._pods.await_end()
