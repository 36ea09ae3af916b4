"""Usage: overlap.py DEVICE

Two replicas train with many buckets, reducing them during backward and then after it. It ends well
if all four results have the same bits.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import torch

from danaus._quorum import Lighthouse
from danaus.ft.deferred import DataParallel
from danaus.ft.member import Member

STEPS = 4


def train(lighthouse, replica, kind, overlap):
    # On a GPU, backward must still be queued when the first buckets start.
    width, device = 64, torch.device(kind)
    if kind == "cuda":
        width, device = 2048, torch.device(kind, replica % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(6))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start = torch.nn.utils.parameters_to_vector(model.parameters())

    def forward(number):
        inputs = torch.randn(2 * width, width, generator=torch.Generator().manual_seed(number))
        return (model(inputs.to(device)) - 1).square().mean(), len(inputs)

    with Member(lighthouse, replica=replica) as member:
        member.register_tensors(dict(model.named_parameters()), shared=True)
        options = {"bucket_bytes": 4 * width * (width + 1), "overlap": overlap}
        sync = DataParallel(member, model.parameters(), lambda _: optimizer.step(), **options)
        assert [sync.step(forward).replicas for _ in range(STEPS)] == [(0, 1)] * STEPS
    change = torch.nn.utils.parameters_to_vector(model.parameters()) - start
    assert change.any()
    return change.detach().cpu().numpy().tobytes()


def main():
    results = set()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for overlap in (True, False):
            patient = {"join_timeout": None, "heartbeat_timeout": None, "hang_timeout": 600}
            with closing(Lighthouse(replicas=2, total_steps=STEPS, **patient)) as lighthouse:
                runs = [
                    pool.submit(train, lighthouse.address, n, sys.argv[1], overlap) for n in (0, 1)
                ]
                results.update(run.result() for run in runs)
    assert len(results) == 1


if __name__ == "__main__":
    main()
