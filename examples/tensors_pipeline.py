"""Pipeline parallelism: each proc has one stage of the model, and microbatches flow through them.

The script issues one microbatch after another. The stages still overlap, since each runs its own
operations as soon as their inputs have come.
"""

import torch
from torch import nn

import danaus
from danaus.actor import ProcMesh, this_host

MICROBATCHES, WIDTH = 4, 16


def pipelined(meshes, stages, inputs, targets):
    passes = []
    for x, target in zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True):
        ends = []
        for mesh, stage in zip(meshes, stages, strict=True):
            received = x.detach().to_mesh(mesh).requires_grad_()
            x = stage(received)
            ends.append((received, x))
        ends[-1] = (received, nn.functional.mse_loss(x, target) / MICROBATCHES)
        passes.append(ends)

    for ends in passes:
        gradient = None
        for index, (received, output) in reversed(list(enumerate(ends))):
            weights = list(stages[index].parameters())
            gradients = danaus.grad_generator([output], [received, *weights], [gradient])
            # The stage before can start while this one computes the gradients of its weights.
            gradient = next(gradients).to_mesh(meshes[max(index - 1, 0)])
            for weight, part in zip(weights, gradients, strict=True):
                weight.grad = part if weight.grad is None else weight.grad + part
    return sum(ends[-1][1].detach() for ends in passes)


def main(procs: ProcMesh) -> None:
    meshes = [procs.slice(pp=index) for index in range(procs.size("pp"))]
    stages = []
    for mesh in meshes:
        with mesh.activate():
            stages.append(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    with meshes[0].activate():
        inputs = torch.randn(32, WIDTH)
    targets = inputs.flip(1).to_mesh(meshes[-1])

    loss = danaus.inspect(pipelined(meshes, stages, inputs, targets))

    gradients = [danaus.inspect(weight.grad) for stage in stages for weight in stage.parameters()]
    model = nn.Sequential(*map(danaus.inspect, stages))
    expected = nn.functional.mse_loss(model(danaus.inspect(inputs)), danaus.inspect(targets))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, list(model.parameters())))
    print(f"loss {loss:.4f} and {len(gradients)} gradients match one process")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(this_host().spawn_procs({"pp": 4}, preload=["danaus.tensors"]))
