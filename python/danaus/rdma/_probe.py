"""Which paths this process has to other hosts, and why."""

import warnings
from typing import Any, Literal

from danaus import _rdma, _settings

Backend = Literal["ibverbs", "tcp", "none"]


class RDMATcpFallbackWarning(Warning):
    """Transfers between hosts go over TCP, for want of working RDMA hardware."""


class RDMAReadTransferWarning(Warning):
    """A read from another host into GPU memory passes through host memory."""


class RDMAWriteTransferWarning(Warning):
    """A write to another host from GPU memory passes through host memory."""


def why_not_ibverbs() -> str | None:
    if _settings.value("rdma_disable_ibverbs"):
        return "rdma_disable_ibverbs is set"
    return _rdma.fabric()[0]


def is_ibverbs_available() -> bool:
    """Whether a trial read has worked on one of this host's RDMA ports."""
    return _rdma.fabric()[0] is None


def is_rdma_available() -> bool:
    """The old name of `is_ibverbs_available`."""
    warnings.warn("use is_ibverbs_available or get_rdma_backend", DeprecationWarning, stacklevel=2)
    return is_ibverbs_available()


def get_rdma_backend() -> Backend:
    """The best path to other hosts that the hardware and the settings allow."""
    if why_not_ibverbs() is None:
        return "ibverbs"
    return "tcp" if _settings.value("rdma_allow_tcp_fallback") else "none"


def allowed_paths() -> int:
    verbs = 0 if _settings.value("rdma_disable_ibverbs") else _rdma.VERBS
    tcp = _rdma.TCP if _settings.value("rdma_allow_tcp_fallback") else 0
    return _rdma.DIRECT | _rdma.SOCKET | verbs | tcp


def report() -> dict[str, Any]:
    """For `danaus doctor`. A port's `state` is `works`, or why it does not."""
    nics = [{**nic, "state": nic["flaw"] or "works"} for nic in _rdma.fabric()[1]]
    return {"backend": get_rdma_backend(), "reason": why_not_ibverbs(), "nics": nics}
