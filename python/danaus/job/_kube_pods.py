"""A mesh of pods: making it, waiting for it, and taking it away."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from danaus.job import _kube_objects as objects
from danaus.job._addresses import tcp_address
from danaus.job._key import Key
from danaus.job._kube_api import Api, Unavailable
from danaus.job._kube_objects import Blueprint, Json
from danaus.job._waiting import JobError, Pending, last_lines, settles

_HOPELESS = (
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
)
_REFUSED = re.compile("is forbidden|is invalid|denied the request")
# A quota may come free, and a new namespace gets its default account in a moment.
_FOR_NOW = re.compile('exceeded quota|serviceaccount "default" not found')
_DEFAULT_GRACE_SECONDS = 30
_END_SECONDS = 10


class Worker(NamedTuple):
    address: str
    pod: Json


def _is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def _check_container(pod: str, status: Json) -> None:
    waiting = status.get("state", {}).get("waiting", {})
    if waiting.get("reason") in _HOPELESS:
        raise JobError(f"pod {pod} cannot start: {waiting['reason']}: {waiting.get('message')}")
    ended = status.get("state", {}).get("terminated")
    ended = ended or (waiting and status.get("lastState", {}).get("terminated"))
    # One that was killed, as when a node restarts, may well run the next time.
    if ended and (0 < ended["exitCode"] <= 128 or ended.get("reason") == "OOMKilled"):
        said = last_lines(ended.get("message", "")) or ended.get("reason")
        raise JobError(f"pod {pod} ended with status {ended['exitCode']}: {said}")


@dataclass(frozen=True)
class Pods:
    """Workers that `selector` finds, each with its rank in a label."""

    api: Api
    selector: str
    rank_label: str
    size: int
    port: int

    def _all(self) -> list[Json]:
        return self.api.find("pod", label_selector=self.selector)

    def _rank(self, pod: Json) -> str | None:
        rank: str | None = pod["metadata"].get("labels", {}).get(self.rank_label)
        return rank

    def _warning(self, kind: str, name: str) -> str | None:
        about = f"involvedObject.kind={kind},involvedObject.name={name},type=Warning"
        try:
            events = self.api.find("event", field_selector=about)
        except JobError:  # They only add to a message.
            return None
        events.sort(key=lambda event: event.get("lastTimestamp") or "")
        return events[-1].get("message") if events else None

    def _why_missing(self, rank: int) -> str:
        where = f"in namespace {self.api.namespace}"
        return f"no pod {where} has the labels {self.selector},{self.rank_label}={rank}"

    def _why_unready(self, pod: Json) -> str:
        name, status = pod["metadata"]["name"], pod.get("status", {})
        for kind in ("initContainerStatuses", "containerStatuses"):
            for container in status.get(kind, []):
                _check_container(name, container)
        for condition in status.get("conditions", []):
            if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
                return f"pod {name} cannot be scheduled: {condition.get('message')}"
        warning = self._warning("Pod", name)
        return f"pod {name} is {status.get('phase')}, not ready" + f": {warning}" * bool(warning)

    def look(self, ranks: range, but: str | None = None) -> list[Worker] | Pending:
        """Raises JobError if they will not come. The pod with the uid `but` does not count."""
        try:
            pods = [pod for pod in self._all() if pod["metadata"]["uid"] != but]
        except Unavailable as error:
            return Pending(str(error))
        ranked: dict[str | None, list[Json]] = {}
        for pod in pods:
            if "deletionTimestamp" not in pod["metadata"]:
                ranked.setdefault(self._rank(pod), []).append(pod)
        workers = []
        for rank in ranks:
            match ranked.get(str(rank), []):
                case []:
                    return Pending(self._why_missing(rank))
                case [pod] if _is_ready(pod):
                    workers.append(Worker(tcp_address(pod["status"]["podIP"], self.port), pod))
                case [pod]:
                    return Pending(self._why_unready(pod))
                case several:
                    names = ", ".join(pod["metadata"]["name"] for pod in several)
                    raise JobError(f"several pods of {self.selector} have rank {rank}: {names}")
        return workers

    def exist(self) -> bool:
        return {str(rank) for rank in range(self.size)} <= set(map(self._rank, self._all()))


@dataclass(frozen=True)
class OwnPods(Pods):
    """Those of a StatefulSet of ours. All its objects have one name, and the Service owns them."""

    name: str
    blueprint: Blueprint

    @classmethod
    def planned(cls, api: Api, name: str, blueprint: Blueprint) -> OwnPods:
        selector = ",".join(f"{key}={value}" for key, value in objects.selector(name).items())
        return cls(
            api, selector, objects.RANK_LABEL, blueprint.size, blueprint.port, name, blueprint
        )

    def create(self, key: Key, owner: Json | None = None) -> None:
        uid = self.api.create("service", self.blueprint.service(self.name, owner))
        service = objects.reference("Service", self.name, uid)
        self.api.create("secret", self.blueprint.secret(self.name, service, key))
        self.api.create("stateful_set", self.blueprint.stateful_set(self.name, service))

    def _rank(self, pod: Json) -> str:
        """Kubernetes before 1.28 has no label for it."""
        return str(pod["metadata"]["name"].rpartition("-")[2])

    def _why_missing(self, rank: int) -> str:
        warning = self._warning("StatefulSet", self.name)
        if warning and _REFUSED.search(warning) and not _FOR_NOW.search(warning):
            raise JobError(warning)
        return warning or f"pod {self.name}-{rank} has not been made yet"

    def exist(self) -> bool:
        return self.api.exists("stateful_set", self.name)

    def delete(self) -> None:
        """The Service goes first: should a later call be refused, its dependents still follow."""
        for kind in ("service", "stateful_set", "secret"):
            self.api.delete(kind, self.name)

    def await_end(self) -> None:
        spec = self.blueprint.template["spec"]
        grace = spec.get("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS)
        if not settles(lambda: not self._all(), grace + _END_SECONDS):
            for pod in self._all():
                self.api.evict(pod)
