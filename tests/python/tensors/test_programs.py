"""Random programs of operations, reductions and moves, against one local tensor for each rank."""

import functools
import itertools
import math
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from danaus import coalescing, compile
from danaus.tensors import _moves, _transfers
from properties import examples
from tensors.shards import assert_close, ranks, shards

# All are exact, so that the order of a sum cannot matter.
UNARY = [
    lambda x: x * 2 - 1,
    lambda x: x.flip(list(range(x.ndim))),
    lambda x: x.transpose(0, -1),
    lambda x: x[1:] if x.ndim else x[None],
    lambda x: x.sum(0).to(x.dtype),
    lambda x: x.reshape(-1),
    lambda x: x.neg_(),
    lambda x: x.to(torch.float64 if x.dtype == torch.int64 else torch.int64),
]
BINARY = [
    lambda x, y: x + y.sum().to(x.dtype),
    lambda x, y: torch.cat([x.flatten(), y.flatten().to(x.dtype)])[:7],
    lambda x, y: x.sub_(y.count_nonzero()),
]
FOLDS = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def points(sizes):
    return [
        dict(zip(sizes, at, strict=True)) for at in itertools.product(*map(range, sizes.values()))
    ]


class Value(NamedTuple):
    """A distributed tensor's mesh, and what each of its ranks should hold."""

    mesh: object
    local: list

    def at(self, point):
        return self.local[points(self.mesh.sizes).index(point)]


def reduced(value, dims, reduction, scatter):
    sizes, results = value.mesh.sizes, []
    for point in points(sizes):
        terms = [value.at(point | other) for other in points({dim: sizes[dim] for dim in dims})]
        terms = [term[point[dims[0]]] for term in terms] if scatter else terms
        if reduction == "stack":
            results.append(torch.stack(terms))
            continue
        total = functools.reduce(FOLDS[reduction], terms).clone()
        if reduction == "avg":
            total.div_(len(terms), rounding_mode=None if total.is_floating_point() else "trunc")
        results.append(total)
    return results


class Program:
    """Each step is done locally as it is drawn, and kept to be run on the procs."""

    def __init__(self, draw, whole):
        self.draw, self.whole = draw, whole
        self.values, self.steps = [], []

    def choose(self, options):
        return self.draw(st.sampled_from(list(options)))

    def add(self, mesh, local, step):
        self.values.append(Value(mesh, local))
        self.steps.append(step)

    def some(self, mesh=None):
        index = self.choose(i for i, v in enumerate(self.values) if mesh in (None, v.mesh))
        return index, self.values[index]

    def selection(self, sizes):
        chosen = {}
        for dim, size in sizes.items():
            start = self.choose(range(size))
            kept = slice(start, self.choose(range(start + 1, size + 1)))
            chosen[dim] = self.choose([slice(None), slice(None, None, 2), start, kept])
        return chosen

    def create(self):
        mesh = self.whole.slice(**self.selection(self.whole.sizes)) if self.values else self.whole
        shape = self.choose([(2, 3), (), (4,), (0, 2)])

        def make(rank):
            return torch.arange(math.prod(shape)).view(shape) + 3 * rank

        def step(tensors):
            with mesh.activate():
                return make(ranks(mesh))

        self.add(mesh, [make(rank) for rank in range(len(mesh))], step)

    def unary(self):
        (i, x), function = self.some(), self.choose(UNARY)
        self.add(x.mesh, list(map(function, x.local)), lambda tensors: function(tensors[i]))

    def binary(self):
        (i, x), function = self.some(), self.choose(BINARY)
        j, y = self.some(x.mesh)
        local = list(map(function, x.local, y.local))
        self.add(x.mesh, local, lambda tensors: function(tensors[i], tensors[j]))

    def reduce(self):
        (i, x), reduction = self.some(), self.choose([*FOLDS, "stack", "stack", "stack"])
        if not (labels := list(x.mesh.sizes)):
            return
        scatter = self.draw(st.booleans())
        most = 1 if scatter or reduction == "stack" else len(labels)
        dims = self.draw(st.lists(st.sampled_from(labels), min_size=1, max_size=most, unique=True))
        size = x.mesh.sizes[dims[0]]

        def prepare(t):
            t = t.long() % 5 if reduction in ("avg", "product", "band", "bor", "bxor") else t
            return (
                torch.stack([t + row for row in range(size)], -1).movedim(-1, 0) if scatter else t
            )

        given = Value(x.mesh, list(map(prepare, x.local)))
        local = reduced(given, dims, reduction, scatter)
        if local[0].shape == given.local[0].shape and self.draw(st.booleans()):
            local = list(map(torch.Tensor.copy_, given.local, local))
            self.add(x.mesh, local, lambda ts: prepare(ts[i]).reduce_(dims, reduction, scatter))
        else:
            local = [each.contiguous() for each in local]
            self.add(x.mesh, local, lambda ts: prepare(ts[i]).reduce(dims, reduction, scatter))

    def move(self):
        i, x = self.some()
        chosen = self.selection(x.mesh.sizes)
        source = x.mesh.slice(**chosen)
        placed = self.selection(self.whole.sizes)
        for dim, size in source.sizes.items():
            start = self.choose(range(self.whole.sizes[dim] - size + 1))
            placed[dim] = slice(start, start + size)
        destination, local = self.whole.slice(**placed), []
        for point in points(destination.sizes):
            origin = {
                dim: range(x.mesh.sizes[dim])[at][point[dim]] if isinstance(at, slice) else at
                for dim, at in chosen.items()
            }
            local.append(x.at(origin).clone(memory_format=torch.contiguous_format))
        self.add(destination, local, lambda ts: ts[i].slice_mesh(**chosen).to_mesh(destination))

    def run(self):
        tensors = []
        for step in self.steps:
            tensors.append(step(tensors))
        return tensors


def check_a_program(draw, whole):
    program = Program(draw, whole)
    program.create()
    kinds = [program.reduce, program.move, program.unary, program.binary, program.create]
    for _ in range(12):
        program.choose(kinds)()
    manner = program.choose(["eager", "coalesced", "compiled"])
    with coalescing() if manner == "coalesced" else nullcontext():
        tensors = compile(program.run)() if manner == "compiled" else program.run()
    for tensor, value in zip(tensors, program.values, strict=True):
        assert (tensor.mesh.sizes, tensor.shape) == (value.mesh.sizes, value.local[0].shape)
        assert_close(shards(tensor), value.local, rtol=0, atol=0)


def meshes(eight):
    six = eight.slice(procs=slice(1, 7))
    return {
        1: eight.slice(procs=slice(1, 8, 3)),
        2: six.split(procs=("a", "b"), a=2),
        3: eight.split(procs=("a", "b", "c"), a=2, b=2),
    }


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@examples(15)
@given(data=st.data())
def test_random_programs_match_local_ones(eight, dimensions, data):
    check_a_program(data.draw, meshes(eight)[dimensions])


@pytest.mark.slow
@examples(200)
@given(data=st.data())
def test_many_more_programs_match(eight, data):
    check_a_program(data.draw, meshes(eight)[data.draw(st.integers(1, 3))])


@pytest.fixture
def small_groups(monkeypatch):
    """Eight procs then exchange in three stages, as more than 4,096 would."""
    plans = (_moves._plan_reduction, _moves._plan_move)
    monkeypatch.setattr(_transfers, "MAX_MEMBERS", 2)
    for plan in plans:
        plan.cache_clear()
    yield
    for plan in plans:
        plan.cache_clear()


@pytest.mark.usefixtures("small_groups")
def test_more_procs_than_a_group_holds_exchange_in_stages(eight):
    with eight.activate():
        x = torch.arange(16.0).view(8, 2) + 16 * ranks(eight)
    value = Value(eight, shards(x))
    for reduction, scatter in itertools.product(["sum", "avg", "stack"], [False, True]):
        expected = reduced(value, ["procs"], reduction, scatter)
        assert_close(shards(x.reduce("procs", reduction, scatter)), expected)
    assert_close(shards(x.slice_mesh(procs=5).to_mesh(eight)), [value.local[5]] * 8)
    with pytest.raises(ValueError, match="multiple of 3 procs"):
        ranks(eight.slice(procs=slice(6))).reduce("procs")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool, torch.uint8])
def test_other_types_are_reduced_and_moved(active, dtype):
    x = (torch.arange(4).view(2, 2) * ranks(active)).to(dtype)
    value = Value(active, shards(x))
    for reduction, scatter in itertools.product(["sum", "stack"], [False, True]):
        expected = reduced(value, ["cols"], reduction, scatter)
        assert_close(shards(x.reduce("cols", reduction, scatter)), expected)
    assert_close(shards(x.slice_mesh(rows=1).to_mesh(active)), value.local[2:] * 2)


def test_large_tensors_cross_both_ways_and_keep_the_value_that_was_sent(mesh):
    rows = [mesh.slice(rows=row) for row in range(2)]
    sent = []
    for row in rows:
        with row.activate():
            sent.append(torch.arange(_transfers._PIECE_BYTES // 4 + 1) * len(sent))
    received = [sent[0].to_mesh(rows[1]), sent[1].to_mesh(rows[0])]
    sent[1].zero_()
    assert_close(shards(received[1])[1], torch.arange(len(sent[1])))
    assert not received[0].any()
