"""Usage: process_groups.py [pretend]

Two members of a ProcessGroupNCCL, a thread each, on two GPUs if there are two. It ends well if
they get what they should.
"""

import os
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier, local

import pytest
import torch
import torch.distributed as dist

from danaus import _gpu, ft
from danaus.errors import AbortedError

LONG = timedelta(minutes=4)
both = Barrier(2, timeout=LONG.total_seconds())


def exercise(rank, store, device):
    def values(member):
        return torch.arange(6.0, device=device) + 10 * member

    def empty(*shape):
        return torch.empty(shape, device=device)

    group = ft.ProcessGroupNCCL(LONG)
    group.configure(f"{store}/first", "replica", rank, 2)
    strided = values(rank).view(2, 3).t()
    group.allreduce([strided], dist.ReduceOp.AVG).wait()
    assert torch.equal(strided, values(0.5).view(2, 3).t())
    group.allgather_into_tensor_coalesced([whole := empty(2, 6)], [values(rank)]).wait()
    assert torch.equal(whole, torch.stack([values(0), values(1)]))
    group.reduce_scatter_tensor_coalesced([share := empty(3)], [values(rank)]).wait()
    assert torch.equal(share, (values(0) + values(1)).chunk(2)[rank])
    group.alltoall_base(mixed := empty(4 + 4 * rank), values(rank), [], [2, 4]).wait()
    assert mixed.tolist() == [[0, 1, 10, 11], [2, 3, 4, 5, 12, 13, 14, 15]][rank]
    group.broadcast_one(sent := values(rank), 1).wait()
    assert torch.equal(sent, values(1))
    group.allreduce([count := torch.tensor([rank + 1])]).wait()
    assert count.item() == 3 and group.errored() is None

    both.wait()
    if rank == 0:
        pending = group.allreduce([values(0)])
        group.abort()
        with pytest.raises(AbortedError):
            pending.wait()
        assert isinstance(group.errored(), AbortedError)
    # A member that regrouped any sooner would fail that operation in another way.
    both.wait()
    group.configure(f"{store}/second", "replica", rank, 2)
    group.allreduce([total := values(rank)]).wait()
    assert torch.equal(total, values(0) + values(1)) and group.errored() is None
    both.wait()
    return group.getBackendName()


def main():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    own = local()
    if pretends := sys.argv[1:] == ["pretend"]:
        import pretend

        pretend.to_have_gpu(0)
        _gpu.place_of = lambda tensor: (own.gpu, 0)

    def member(rank):
        own.gpu = rank
        device = "cpu" if pretends else f"cuda:{rank % torch.cuda.device_count()}"
        try:
            return exercise(rank, f"127.0.0.1:{store.port}", device)
        except BaseException:
            # The other member would wait for this one.
            traceback.print_exc()
            os._exit(1)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(member, range(2))) == ["torchft-nccl"] * 2


main()
