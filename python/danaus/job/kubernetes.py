"""A job on Kubernetes. It needs no operator, only the rights in `deploy/rbac.yaml`."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from danaus.job import _checks, _kube_objects
from danaus.job._addresses import attach_meshes, is_routed, route_through
from danaus.job._key import Key
from danaus.job._kube_api import Api, KubeConfig, plain
from danaus.job._kube_forward import forward
from danaus.job._kube_objects import RANK_LABEL, Blueprint
from danaus.job._kube_pods import OwnPods, Pods, Worker
from danaus.job._trait import JobState, JobTrait
from danaus.job._waiting import Patience, Pending

__all__ = ["ImageSpec", "KubeConfig", "KubernetesJob"]

# Source for `python -c`, which starts a worker on MONARCH_PORT with the key in DANAUS_KEY_FILE.
_WORKER_BOOTSTRAP_SCRIPT = _kube_objects.BOOTSTRAP_SCRIPT
# Kubernetes appends 11 characters to a StatefulSet's name in a label of at most 63.
_STEM_LENGTH = 40


@dataclass(frozen=True)
class ImageSpec:
    """An image whose `python` has Danaus. `resources` are both requested and the limits."""

    image: str
    resources: Mapping[str, str | int] | None = None


@dataclass(frozen=True)
class _Search:
    size: int
    port: int
    selector: str
    rank_label: str


class KubernetesJob(JobTrait):
    """Meshes of pods, which it makes or finds. `timeout` bounds the wait for them, in seconds.

    With `kubeconfig` the client is outside the cluster, and goes through `kubectl port-forward`
    to the first pod, or through the worker at `attach_to`.
    """

    def __init__(
        self,
        namespace: str,
        timeout: float | None = None,
        kubeconfig: KubeConfig | None = None,
        attach_to: str | None = None,
    ) -> None:
        super().__init__()
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
            raise ValueError(f"{namespace!r} cannot name a namespace")
        if not isinstance(kubeconfig, KubeConfig | None):
            raise TypeError(f"kubeconfig is a KubeConfig.from_path(...), not {kubeconfig!r}")
        self._api = Api(namespace, kubeconfig)
        self._timeout = _checks.timeout(timeout)
        self._attach_to = attach_to
        self._meshes: dict[str, Blueprint | _Search] = {}
        self._pods: list[Pods] = []
        self._key: Key | None = None

    def add_mesh(
        self,
        name: str,
        num_replicas: int,
        label_selector: str | None = None,
        pod_rank_label: str = RANK_LABEL,
        image_spec: ImageSpec | None = None,
        port: int = 26600,
        pod_template: Any = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        """Pods to make, from `image_spec` or a `V1PodTemplateSpec`, or else pods to find."""
        if self.active:
            raise RuntimeError("cannot add a mesh to a job that is active")
        if not re.fullmatch(r"[a-z][a-z0-9]{0,62}", name):
            raise ValueError(
                f"{name!r} cannot name a mesh: use 1 to 63 lowercase letters and digits, "
                "starting with a letter"
            )
        size, port = _checks.count("num_replicas", num_replicas), _checks.fixed_port(port)
        if image_spec is None and pod_template is None:
            if labels is not None or annotations is not None:
                raise ValueError("labels and annotations need an image_spec or a pod_template")
            usual = f"app.kubernetes.io/name=monarch-worker,monarch.pytorch.org/mesh-name={name}"
            self._meshes[name] = _Search(size, port, label_selector or usual, pod_rank_label)
            return
        if image_spec is not None and pod_template is not None:
            raise ValueError("give either image_spec or pod_template, not both")
        if label_selector is not None or pod_rank_label != RANK_LABEL:
            raise ValueError("label_selector and pod_rank_label are for pods that exist already")
        if image_spec:
            template = _kube_objects.plain_template(image_spec.image, image_spec.resources)
        else:
            _kube_objects.worker_of(template := plain(pod_template))
        metadata = dict(labels or {}), dict(annotations or {})
        self._meshes[name] = Blueprint(size, port, template, *metadata)

    def _own_pods(self) -> list[OwnPods]:
        return [pods for pods in self._pods if isinstance(pods, OwnPods)]

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a KubernetesJob has no batch mode: run the script in a pod")
        if not self._meshes:
            raise ValueError("the job has no mesh: call add_mesh")
        self._pods, self._key = [], None
        try:
            for name, mesh in self._meshes.items():
                if isinstance(mesh, _Search):
                    found = Pods(self._api, mesh.selector, mesh.rank_label, mesh.size, mesh.port)
                    self._pods.append(found)
                    continue
                unique = f"{name[:_STEM_LENGTH]}-{secrets.token_hex(5)}"
                self._pods.append(own := OwnPods.planned(self._api, unique, mesh))
                self._key = Key.of_program()
                own.create(self._key)
        except BaseException:
            self._abandon()
            raise

    def _look(self) -> list[Worker] | Pending:
        workers = []
        for pods in self._pods:
            if isinstance(found := pods.look(range(pods.size)), Pending):
                return found
            workers += found
        return workers

    def _state(self) -> JobState:
        try:
            workers = Patience(self._timeout).until(self._look)
            api = self._api
            if self._attach_to:
                route_through(self._attach_to, self._key)
            elif api.kubeconfig and not is_routed():
                pod, port = workers[0].pod["metadata"]["name"], self._pods[0].port
                route_through(forward(api.kubeconfig, api.namespace, pod, port), self._key)
            sizes = {name: mesh.size for name, mesh in self._meshes.items()}
            return JobState(attach_meshes(sizes, [each.address for each in workers], self._key))
        except BaseException:
            self._abandon()
            raise

    def can_run(self, spec: JobTrait) -> bool:
        return (
            isinstance(spec, KubernetesJob)
            and (spec._api.namespace, spec._meshes) == (self._api.namespace, self._meshes)
            and spec._api.kubeconfig == self._api.kubeconfig
            and self.active
            and all(pods.exist() for pods in self._pods)
        )

    def _kill(self) -> None:
        if not self._own_pods():
            raise NotImplementedError("the job found its pods, so it is not for it to delete them")
        for pods in self._own_pods():
            pods.delete()
        for pods in self._own_pods():
            pods.await_end()
