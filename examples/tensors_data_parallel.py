"""Data parallelism: each proc has the whole model, and its own part of the batch."""

import torch
from torch import nn

import danaus
from danaus.actor import ProcMesh, this_host


def train(model: nn.Module, inputs, labels, average=lambda tensors: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        results = [loss.detach(), *(weight.grad for weight in model.parameters())]
        average(results)
        optimizer.step()
    return results


def main(procs: ProcMesh) -> None:
    with procs.activate():
        model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
        # Each proc has drawn its own weights. All take those of the first.
        for weight in model.parameters():
            weight.data = weight.data.slice_mesh(dp=0).to_mesh(procs)
        inputs, labels = torch.randn(8, 16), torch.randint(4, (8,))
        batch = [part.reduce("dp", "stack").flatten(0, 1) for part in (inputs, labels)]
        start = danaus.fetch_shard([model, *batch])

        results = train(model, inputs, labels, lambda tensors: danaus.reduce_(tensors, "dp", "avg"))

    results = danaus.inspect(results)
    torch.testing.assert_close(results, train(*start.get()))
    print(f"loss {results[0]:.4f} and {len(results) - 1} gradients match one process")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(this_host().spawn_procs({"dp": 4}, preload=["danaus.tensors"]))
