"""What each collective computes, against NumPy and torch."""

import functools
import random

import numpy as np
import pytest
import torch

from danaus import _collective

# Empty, shorter than a vector, one round, and several rounds with a ragged end.
LENGTHS = [0, 3, 5_001, 700_003]


def finish(works):
    works = list(works)
    for work in works:
        work.wait()
    return works


def noise(count, length, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)
    return [torch.randn(length, generator=generator).to(dtype) for _ in range(count)]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_an_average_is_summed_in_rank_order_and_rounded_once(make_groups, size, dtype):
    groups = make_groups(size)
    wide = torch.promote_types(dtype, torch.float32)
    for length in LENGTHS:
        inputs = noise(size, length, dtype)
        outputs = [torch.empty_like(array) for array in inputs]
        works = finish(
            group.allreduce(inputs[rank], outputs[rank], op="avg", scale=rank + 1, weight=rank + 2)
            for rank, group in enumerate(groups)
        )
        weight = sum(range(2, size + 2))
        total = sum(array.to(wide) * (rank + 1) for rank, array in enumerate(inputs))
        for work, output in zip(works, outputs, strict=True):
            assert torch.equal(output, (total / torch.tensor([weight], dtype=wide)).to(dtype))
            assert (work.weight, work.contributors) == (weight, tuple(range(size)))
            assert (work.finite, work.nonfinite) == (True, ())
        assert all(map(torch.equal, inputs, noise(size, length, dtype)))


REDUCTIONS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "?"])
def test_every_reduction_works_in_place(make_groups, dtype):
    groups = make_groups(3)
    values = np.random.default_rng(0).integers(-9, 10, (3, 70_001)).astype(dtype)
    for op, function in (REDUCTIONS | (BITWISE if dtype[0] != "f" else {})).items():
        arrays = values.copy()
        finish(group.allreduce(row, row, op=op) for group, row in zip(groups, arrays, strict=True))
        assert (arrays == functools.reduce(function, values)).all(), op


@pytest.mark.parametrize("method", ["allreduce", "allreduce_quantized"])
@pytest.mark.parametrize("length", LENGTHS[1:])
def test_a_member_without_input_gets_the_result_and_adds_no_weight(make_groups, method, length):
    groups = make_groups(3)
    for given, expected in [([2, None, 4], 3), ([None] * 3, 0)]:
        outputs = np.full((3, length), 7, "f4")
        works = finish(
            getattr(group, method)(value and np.full(length, value, "f4"), output, op="avg")
            for group, value, output in zip(groups, given, outputs, strict=True)
        )
        np.testing.assert_allclose(outputs, expected, rtol=1e-6)
        assert {work.contributors for work in works} == {(0, 2) if expected else ()}


@pytest.mark.parametrize("method", ["allreduce", "allreduce_quantized", "allreduce_tree"])
@pytest.mark.parametrize("length", LENGTHS[1:])
@pytest.mark.parametrize("poison", [np.nan, -np.inf, None])
def test_all_learn_whose_input_is_not_finite(make_groups, method, length, poison):
    arrays = np.ones((3, length), "f4")
    if poison is None:
        arrays[:, -1] = 3e38
    else:
        arrays[1, -1] = poison

    def start(rank, group):
        if method == "allreduce_tree":
            return group.allreduce_tree([(rank, rank + 1, arrays[rank])], arrays[rank], 3)
        return getattr(group, method)(arrays[rank], arrays[rank])

    for work in finish(start(*member) for member in enumerate(make_groups(3))):
        assert (work.finite, work.nonfinite) == (False, () if poison is None else (1,))


def tree_sum(leaves):
    if len(leaves) == 1:
        return leaves[0]
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return tree_sum(leaves[:half]) + tree_sum(leaves[half:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "length"), [(1, 10), (7, 5_001), (16, 150_001), (23, 33)])
def test_the_tree_gives_the_same_bits_however_leaves_are_spread(make_groups, dtype, count, length):
    leaves = noise(count, length, dtype)
    expected = (tree_sum(leaves).float() / torch.tensor([float(count)])).to(dtype)
    for size in [1, 2, 3, 5]:
        holders = random.Random(size).choices(range(size), k=count)
        outputs = torch.empty(size, length, dtype=dtype)
        works = []
        for rank, group in enumerate(make_groups(size)):
            held = [leaf for leaf in range(count) if holders[leaf] == rank]
            parts = [(a, b, tree_sum(leaves[a:b])) for a, b in _collective.subtrees(held, count)]
            works.append(
                group.allreduce_tree(parts, outputs[rank], count, op="avg", weight=len(held))
            )
        finish(works)
        assert all(torch.equal(output, expected) for output in outputs)


def test_subtrees_are_the_fewest_that_cover():
    assert _collective.subtrees([6, 1, 2, 3, 4, 5], 7) == [(1, 2), (2, 4), (4, 7)]
    assert _collective.subtrees(range(7), 7) == [(0, 7)]
    assert _collective.subtrees([], 7) == []
    assert _collective.is_subtree(4, 7, 7)
    assert not _collective.is_subtree(4, 7, 8)
    assert not _collective.is_subtree(1, 3, 8)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eight_bits_are_close_and_take_a_quarter_of_the_bytes(make_groups, size, dtype):
    groups = make_groups(size)
    inputs = noise(size, 1_300_001, dtype)
    outputs = torch.empty(size, 1_300_001, dtype=dtype)
    finish(g.allreduce_quantized(inputs[g.rank], outputs[g.rank], op="avg") for g in groups)
    assert (outputs == outputs[0]).all()
    assert (outputs[0] - sum(array.float() for array in inputs) / size).abs().max() < 0.05

    quantized = sum(group.bytes_sent for group in groups)
    assert quantized == sum(group.bytes_received for group in groups)
    finish(group.allreduce(*[inputs[group.rank].float()] * 2) for group in groups)
    assert 0.25 < quantized / (sum(group.bytes_sent for group in groups) - quantized) < 0.26


def test_error_feedback_loses_nothing_for_good(make_groups):
    groups, scales, rounds = make_groups(3), np.array([1, 2, 5]), 50
    inputs = np.random.default_rng(0).normal(size=(3, 2_000)).astype("f4")
    inputs[:, ::100] *= 1000  # Beside these, the rest round to nothing.
    residuals, spares, outputs = np.zeros((3, 3, 2_000), "f4")
    total = np.zeros(2_000)
    for _ in range(rounds):
        before = residuals.copy()
        finish(
            group.allreduce_quantized(
                inputs[rank],
                outputs[rank],
                residual=residuals[rank],
                next_residual=spares[rank],
                op="avg",
                scale=scales[rank],
                weight=scales[rank],
            )
            for rank, group in enumerate(groups)
        )
        assert (residuals == before).all()
        residuals, spares = spares, residuals
        total += outputs[0]
    owed = scales @ residuals / scales.sum()
    np.testing.assert_allclose(total + owed, rounds * scales @ inputs / 8, rtol=1e-5, atol=0.01)
    assert np.abs(owed).max() < np.abs(inputs).max() / 127


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_other_collectives_with_uneven_arrays(make_groups, size, length):
    groups, ranks = make_groups(size), range(size)
    rng = np.random.default_rng(0)
    sent = [[rng.integers(0, 99, length * to // 2 + length // 9) for to in ranks] for _ in ranks]

    sums = [np.empty_like(array) for array in sent[0]]
    finish(group.reduce_scatter(sent[group.rank], sums[group.rank]) for group in groups)
    assert all(np.array_equal(sums[to], sum(row[to] for row in sent)) for to in ranks)

    got = [[np.empty_like(sent[source][to]) for source in ranks] for to in ranks]
    finish(group.alltoall(sent[group.rank], got[group.rank]) for group in groups)
    assert all(
        np.array_equal(got[to][source], sent[source][to]) for to in ranks for source in ranks
    )

    got = [[np.empty_like(array) for array in sums] for _ in ranks]
    finish(group.allgather(sums[group.rank], got[group.rank]) for group in groups)
    assert all(all(map(np.array_equal, row, sums)) for row in got)

    expected = sent[-1][-1].copy()
    finish(group.broadcast(sent[group.rank][-1], size - 1) for group in groups)
    assert all(np.array_equal(row[-1], expected) for row in sent)


def test_two_members_may_both_send_first(make_groups):
    first, _, last = make_groups(3)
    sent = [np.random.default_rng(0).bytes(length) for length in [3_000_001, 0, 5]]
    got = [[bytearray(len(message)) for message in sent] for _ in range(2)]
    works = []
    for group, peer, buffers in [(first, 2, got[0]), (last, 0, got[1])]:
        works += [group.send(message, peer, tag=tag) for tag, message in enumerate(sent)]
        works += [group.recv(buffer, peer, tag=tag) for tag, buffer in enumerate(buffers)]
    finish(works)
    assert got == [sent, sent]
