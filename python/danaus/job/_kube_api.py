"""Kubernetes' official client, with its errors turned into messages."""

from __future__ import annotations

import base64
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from danaus.job._waiting import JobError

try:
    import urllib3
    from kubernetes import client, config
except ModuleNotFoundError as error:
    text = "Kubernetes needs its client: pip install 'danaus[kubernetes]'"
    raise ModuleNotFoundError(text, name=error.name) from None

_REQUEST_SECONDS = 30
_TOO_MANY_REQUESTS, _SERVER_ERROR = 429, 500


class Unavailable(JobError):
    """The API may answer if it is asked again."""


@dataclass(frozen=True)
class KubeConfig:
    """How a client outside the cluster reaches it."""

    path: str | None = None
    settings: dict[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        if not os.path.isfile(file := os.path.abspath(os.path.expanduser(path))):
            raise ValueError(f"there is no kubeconfig {file}")
        return cls(path=file)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """From a `kubernetes.client.Configuration`, with its present token."""
        user = {
            "client-certificate-data": _inline(config.cert_file),
            "client-key-data": _inline(config.key_file),
        }
        for name in config.api_key.keys() & {"authorization", "BearerToken"}:
            user["token"] = config.api_key[name].split()[-1]
        cluster = {
            "server": config.host,
            "certificate-authority-data": _inline(config.ssl_ca_cert),
            "insecure-skip-tls-verify": not config.verify_ssl,
        }
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": {k: v for k, v in cluster.items() if v}}],
            "users": [{"name": "u", "user": {k: v for k, v in user.items() if v}}],
            "contexts": [{"name": "danaus", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "danaus",
        }
        return cls(settings=settings)

    @contextmanager
    def _file(self) -> Iterator[str]:
        if self.path:
            yield self.path
            return
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(self.settings, file)
            file.flush()
            yield file.name


def _inline(path: str | None) -> str | None:
    """The client keeps such files only while its process lives."""
    return base64.b64encode(Path(path).read_bytes()).decode() if path else None


def is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def default_namespace(kubeconfig: KubeConfig | None) -> str:
    try:
        if is_in_pod() and not kubeconfig:
            return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
        current = config.list_kube_config_contexts(kubeconfig and kubeconfig.path)[1]
        return str(current["context"].get("namespace", "default"))
    except (OSError, config.ConfigException):
        return "default"


def _connect(kubeconfig: KubeConfig | None) -> Any:
    settings = client.Configuration()
    try:
        if kubeconfig:
            with kubeconfig._file() as file:
                config.load_kube_config(file, client_configuration=settings)
        elif is_in_pod():
            config.load_incluster_config(client_configuration=settings)
        else:
            config.load_kube_config(client_configuration=settings)
    # The client lets through whatever its YAML reader and credential plugins raise.
    except Exception as error:
        raise JobError(
            f"cannot find a Kubernetes cluster: {' '.join(str(error).split())}"
        ) from None
    # Its own retries log a warning each, and the callers have their own patience.
    settings.retries = False
    return client.ApiClient(settings)


def plain(value: Any) -> Any:
    """An object of the client's, as the JSON that it stands for."""
    return client.ApiClient().sanitize_for_serialization(value)


class Api:
    """One namespace. It connects on first use, and anew after it has been pickled."""

    def __init__(self, namespace: str, kubeconfig: KubeConfig | None) -> None:
        self.namespace = namespace
        self.kubeconfig = kubeconfig
        self._client: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Api, (self.namespace, self.kubeconfig)

    def _call(self, verb: str, kind: str, harmless: tuple[int, ...] = (), **given: object) -> Any:
        self._client = self._client or _connect(self.kubeconfig)
        group = client.AppsV1Api if kind == "stateful_set" else client.CoreV1Api
        method: Callable[..., Any] = getattr(group(self._client), f"{verb}_namespaced_{kind}")
        try:
            return method(namespace=self.namespace, _request_timeout=_REQUEST_SECONDS, **given)
        except client.ApiException as error:
            if error.status in harmless:
                return None
            try:
                reason = json.loads(error.body)["message"]
            except (TypeError, ValueError, KeyError):
                reason = error.reason
            is_passing = error.status == _TOO_MANY_REQUESTS or error.status >= _SERVER_ERROR
            text = f"Kubernetes refused to {verb} a {kind.replace('_', '')}: {reason}"
            raise (Unavailable if is_passing else JobError)(text) from None
        except urllib3.exceptions.HTTPError as error:
            host = self._client.configuration.host
            raise Unavailable(f"cannot reach Kubernetes at {host}: {error}") from None

    def create(self, kind: str, body: dict[str, Any]) -> str:
        """Gives the object's uid."""
        return str(self._call("create", kind, body=body).metadata.uid)

    def patch(self, kind: str, name: str, body: dict[str, Any]) -> None:
        self._call("patch", kind, name=name, body=body)

    def exists(self, kind: str, name: str) -> bool:
        return self._call("read", kind, (404,), name=name) is not None

    def delete(self, kind: str, name: str) -> None:
        self._call("delete", kind, (404,), name=name, propagation_policy="Background")

    def evict(self, pod: dict[str, Any]) -> None:
        """Does not wait for its node, which may be dead. A successor of the same name is safe."""
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        self._call("delete", "pod", (404, 409), name=pod["metadata"]["name"], body=options)

    def find(self, kind: str, **selectors: str) -> list[dict[str, Any]]:
        items = self._call("list", kind, (), **selectors).items
        return [self._client.sanitize_for_serialization(item) for item in items]
