"""Backward a little at a time, and backward by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from danaus import grad_function, grad_generator, inspect
from properties import examples
from tensors.shards import assert_close, values


@grad_function
def swap(x, y):
    return (y * 1, x * 1), lambda first, second: (second, first)


def hooked(x, y):
    result = x * y
    result.register_hook(lambda gradient: gradient * 2)
    return result + 1


COMBINE = [
    torch.mul,
    torch.matmul,
    hooked,
    lambda x, y: x.sin() + y.sum(0),
    lambda x, y: x.unbind()[1] * y.float(),
    lambda x, y: swap(x, y)[0],
]


@examples(60)
@given(data=st.data())
def test_the_generator_agrees_with_autograd_on_any_graph(data):
    generator = torch.Generator().manual_seed(0)
    nodes = [torch.rand(2, 2, generator=generator).double().requires_grad_() for _ in range(3)]
    nodes[0].register_hook(torch.neg)

    def some(count):
        index = st.integers(0, len(nodes) - 1)
        return [nodes[data.draw(index)] for _ in range(count)]

    for _ in range(8):
        nodes.append(data.draw(st.sampled_from(COMBINE))(*some(2)))
    roots, targets = [nodes[-1], *some(1)], some(4)
    seeds = [torch.full_like(roots[0], 3), torch.ones_like(roots[1])]
    expected = torch.autograd.grad(roots, targets, seeds, retain_graph=True, allow_unused=True)
    assert_close(tuple(grad_generator(roots, targets, seeds[:1])), expected)


class Products(TorchDispatchMode):
    count = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.mm.default
        return func(*args, **kwargs or {})


def test_the_generator_computes_only_what_the_next_gradient_needs(mesh):
    def chain():
        x, first, second = (torch.full((2, 2), n, requires_grad=True) for n in (1.0, 2.0, 3.0))
        return (x @ first @ second).sum(), [x, second, first]

    with mesh.activate():
        loss, targets = chain()
    gradients, counts = [], []
    with Products() as products:
        for gradient in grad_generator(loss, targets):
            gradients.append(gradient)
            counts.append(products.count)
    assert counts == [2, 3, 4]
    assert_close(inspect(gradients), torch.autograd.grad(*chain()))
    assert all(target.grad is None for target in targets)


def test_the_generator_refuses_what_has_no_gradient():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        grad_generator(x * 2, torch.ones(2))
    with pytest.raises(ValueError, match="2 grad_roots for 1 roots"):
        grad_generator(x * 2, x, [x, x])


def test_one_backward_can_cross_meshes(mesh):
    first, second = mesh.slice(rows=0), mesh.slice(rows=1)

    @grad_function
    def forward(x):
        return x.to_mesh(second), lambda gradient: gradient.to_mesh(first)

    with first.activate():
        x = torch.arange(4.0, requires_grad=True)
        # The backward of these makes zeros, with no sign of their mesh.
        y = x.view(2, 2).unbind()[1].sort().values
    with second.activate():
        (forward(y) * (1 + second.rank_tensor("cols"))).sum().backward()
    assert values(x.grad) == [[0, 0, 1, 1], [0, 0, 2, 2]]
