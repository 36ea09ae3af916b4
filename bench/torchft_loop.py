"""The same training on torchft, with a launcher that restarts a dead replica at once.

Usage, in torchft's environment: torchft_loop.py OUT REPLICAS
"""

import multiprocessing
import multiprocessing.connection
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

from peer_llama import Llama, report, report_start

# The defaults are 60 s and 5 s. These are as short as is safe for steps of well under a second.
TIMEOUT = timedelta(seconds=5)
HEARTBEAT_TIMEOUT_MS = 1000


def train(out: Path, replica: int, lighthouse: str) -> None:
    report_start(out, replica)
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    llama = Llama(out, replica)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=TIMEOUT),
        llama.load_state_dict,
        llama.state_dict,
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{replica}",
    )
    optimizer = torchft.Optimizer(manager, llama.optimizer)
    while True:
        committed = manager.batches_committed()
        optimizer.zero_grad()
        llama.backward(llama.model)
        _average(manager, [parameter.grad for parameter in llama.model.parameters()])
        llama.clip()
        optimizer.step()
        if manager.is_participating() and manager.batches_committed() > committed:
            tokens = manager.num_participants() * llama.tokens
            report(out, "commit", step=manager.current_step(), replicas=[replica], tokens=tokens)


def _average(manager: torchft.Manager, gradients: list[torch.Tensor]) -> None:
    """Not by torchft's DistributedDataParallel, which in 0.2.0 raises in a kill's survivors."""
    bucket = torch.cat([gradient.flatten() for gradient in gradients])
    manager.allreduce(bucket).wait()
    parts = bucket.split([gradient.numel() for gradient in gradients])
    for gradient, part in zip(gradients, parts, strict=True):
        gradient.copy_(part.view_as(gradient))


def launch(out: Path, replicas: int) -> None:
    lighthouse = LighthouseServer(
        "127.0.0.1:0", 1, join_timeout_ms=1000, heartbeat_timeout_ms=HEARTBEAT_TIMEOUT_MS
    )
    context = multiprocessing.get_context("spawn")
    running: dict[int, multiprocessing.process.BaseProcess] = {}
    while True:
        for replica in range(replicas):
            if replica not in running or not running[replica].is_alive():
                arguments = (out, replica, lighthouse.address())
                running[replica] = context.Process(target=train, args=arguments)
                running[replica].start()
        multiprocessing.connection.wait([process.sentinel for process in running.values()])


if __name__ == "__main__":
    launch(Path(sys.argv[1]), int(sys.argv[2]))
