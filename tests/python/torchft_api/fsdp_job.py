"""Two replicas of two FSDP2 ranks, hooked as torchtitan does. One rank is killed inside the hook,
and its replica is started again. Each rank prints what it ends with, as JSON.

Usage: fsdp_job.py FOLDER
"""

import json
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import wait

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from danaus import ft

KILLED_AT, STEPS_TOGETHER = 3, 6


def train(replica, rank, rendezvous, doomed, went_on_alone):
    torch.manual_seed(replica)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.broadcast_object_list(port := [store.port])
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    mesh = dist.init_device_mesh("cpu", (2,))
    units = [fully_shard(layer, mesh=mesh) for layer in model]
    fully_shard(model, mesh=mesh)
    adam = torch.optim.Adam(model.parameters())

    def load(state):
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["adam"])

    manager = ft.Manager(
        ft.ProcessGroupGloo(),
        load,
        lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=1,
        rank=rank,
        world_size=2,
        store_addr="127.0.0.1",
        store_port=port[0],
    )
    managed = ft.process_group.ManagedProcessGroup(manager)
    managed.register("dp_replicate")

    def reduce(gradient):
        if doomed and rank == 1 and manager.current_step() == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(gradient, group=managed, op=dist.ReduceOp.AVG)

    for unit in units:
        unit.set_all_reduce_hook(reduce)
    optimizer = ft.Optimizer(manager, adam)
    while manager.batches_committed() < manager.current_step() + STEPS_TOGETHER:
        optimizer.zero_grad()
        model(torch.randn(2, 4)).square().mean().backward()
        optimizer.step()
        if manager.current_step() > KILLED_AT:
            went_on_alone.set()
    shards = [parameter.to_local().tolist() for parameter in model.parameters()]
    end = {"replica": replica, "rank": rank, "shards": shards, "step": manager.current_step()}
    os.write(1, f"{json.dumps(end)}\n".encode())
    dist.barrier()  # A rank that leaves takes its whole replica out.
    manager.shutdown()


def main(folder):
    context = multiprocessing.get_context("fork")
    went_on_alone = context.Event()

    def start(replica, doomed=False):
        arguments = f"{folder}/{replica}-{doomed}", doomed, went_on_alone
        ranks = [
            context.Process(target=train, args=(replica, rank, *arguments), daemon=True)
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        return ranks

    survivors, (sibling, victim) = start(0), start(1, doomed=True)
    victim.join()
    sibling.kill()
    assert victim.exitcode == -signal.SIGKILL
    assert went_on_alone.wait(120)
    running = {process.sentinel: process for process in survivors + start(1)}
    while running:
        process = running.pop(wait(running)[0])
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main(sys.argv[1])
