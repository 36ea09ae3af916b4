"""One-sided transfers: a process reads or writes another's memory while that one works on.

    buffer = RDMABuffer(weights)        # in the owner; pass it in any message
    await buffer.read_into(copy)        # anywhere else

Bytes go directly on one host, and over RDMA or TCP between hosts.
"""

from danaus.rdma._buffer import RDMAAction, RDMABuffer
from danaus.rdma._probe import (
    RDMAReadTransferWarning,
    RDMATcpFallbackWarning,
    RDMAWriteTransferWarning,
    get_rdma_backend,
    is_ibverbs_available,
    is_rdma_available,
)

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMATcpFallbackWarning",
    "RDMAWriteTransferWarning",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
]
