"""Tensor parallelism: each proc has a slice of every layer's hidden units, and the whole batch."""

import torch

import danaus
from danaus.actor import ProcMesh, this_host

LAYERS, WIDTH, HIDDEN = 2, 16, 64


@danaus.grad_function
def fan_out(x):
    """Every proc uses `x`, so its gradient is the sum of theirs."""
    return x.view_as(x), lambda gradient: gradient.reduce("tp")


@danaus.grad_function
def fan_in(part):
    return part.reduce("tp"), lambda gradient: gradient


def step(x, ups, downs, enter=lambda x: x, leave=lambda x: x):
    for up, down in zip(ups, downs, strict=True):
        x = x + leave(torch.nn.functional.gelu(enter(x) @ up.t()) @ down)
    loss = x.square().mean()
    return loss, torch.autograd.grad(loss, [*ups, *downs])


def whole(shards):
    """Gathers each tensor's slices, which are along its first axis."""
    return [shard.detach().reduce("tp", "stack").flatten(0, 1) for shard in shards]


def main(procs: ProcMesh) -> None:
    with procs.activate():
        shape = (HIDDEN // procs.size("tp"), WIDTH)
        weights = [torch.randn(shape).div_(8).requires_grad_() for _ in range(2 * LAYERS)]
        x = torch.randn(8, WIDTH).slice_mesh(tp=0).to_mesh(procs)

        loss, gradients = step(x, weights[:LAYERS], weights[LAYERS:], fan_out, fan_in)

    loss, gradients, x, weights = danaus.inspect([loss, whole(gradients), x, whole(weights)])
    weights = [weight.requires_grad_() for weight in weights]
    torch.testing.assert_close((loss, gradients), step(x, weights[:LAYERS], weights[LAYERS:]))
    print(f"loss {loss:.4f} and {len(gradients)} gradients match one process")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(this_host().spawn_procs({"tp": 4}, preload=["danaus.tensors"]))
