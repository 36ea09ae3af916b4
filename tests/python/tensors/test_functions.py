"""The user's code on the procs: remote functions, and actors that are given tensors."""

import asyncio
import copy
import os

import pytest
import torch
from torch import nn

from danaus import RemoteException, Stream, call_on_shard_and_fetch, inspect, remote
from danaus.actor import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    as_endpoint,
    endpoint,
    send,
)
from tensors.shards import assert_close, ranks, shards, values


def test_a_function_runs_on_plain_tensors_and_gives_distributed_ones(active):
    @remote(propagate=lambda pair, scale: {"sum": pair[0] + pair[1], "tag": "kept"})
    def add(pair, scale):
        assert type(pair[0]) is torch.Tensor
        return {"sum": (pair[0] + pair[1]) * scale, "tag": "kept"}

    result = add((ranks(active), torch.tensor(1)), scale=10)
    assert (values(result["sum"]), result["tag"]) == ([10, 20, 30, 40], "kept")
    negate = remote("torch.neg", propagate=torch.empty_like)
    assert values(negate.rref(ranks(active))) == [0, -1, -2, -3]


def test_a_function_may_take_a_module_and_local_data(mesh):
    local = torch.eye(2)
    with mesh.activate():
        layer = nn.Linear(2, 2, bias=False)
    apply = remote(lambda layer, x: layer(x), propagate=lambda layer, x: layer(x))
    assert_close(shards(apply(layer, local)), shards(layer.weight.t()))
    with pytest.raises(ValueError, match="needs an active mesh"):
        apply(nn.Identity(), local)


def test_a_result_gets_the_strides_that_were_promised(active):
    transposed = remote(lambda x: x.t().clone(), propagate=torch.empty_like)
    assert inspect(transposed(torch.arange(4).view(2, 2)).view(4)).tolist() == [0, 2, 1, 3]


def test_a_result_that_was_made_for_inference_is_an_ordinary_tensor(active):
    def infer(x):
        with torch.inference_mode():
            return x + 1

    assert values(remote(infer, propagate=torch.empty_like)(ranks(active)).neg_())[3] == -4


def test_without_propagate_each_signature_is_tried_once_on_copies(active, journal):
    @remote
    def bump(x, repeats):
        journal.write("ran")
        return x.add_(1), x.repeat(repeats)

    x = torch.zeros(2)
    shapes = [bump(x, repeats)[1].shape for repeats in (2, 2, 3)]
    assert shapes == [(4,), (4,), (6,)]
    assert values(x) == [[3, 3]] * 4
    assert len(journal.lines()) == 3 * 4 + 2
    with Stream("other").borrow(x)[1], pytest.raises(TypeError, match="BORROWED"):
        bump(x, 2)


def test_a_function_has_the_adverbs_of_an_endpoint(active, journal):
    x, read = ranks(active), remote(lambda x: x.item())
    answers = read.call(x).get()
    assert (answers.sizes, list(answers.values())) == (active.sizes, [0, 1, 2, 3])
    assert sorted(each.get() for each in read.stream(x)) == [0, 1, 2, 3]
    assert read.choose(x).get() in range(4)
    assert call_on_shard_and_fetch(read, x, shard={"rows": 1}).get() == 2
    assert (
        read.call_one(x.slice_mesh(rows=1, cols=1).to_mesh(active.slice(rows=0, cols=0))).get() == 3
    )
    port, receiver = Channel.open_ranked()
    send(read, (x,), {}, port)
    send(read, (x,), {}, port, "choose")
    assert {receiver.recv().get() for _ in range(5)} == {(rank, rank) for rank in range(4)}
    remote(lambda x: journal.write(x.item())).broadcast(x)
    shards(x)
    assert sorted(journal.lines()) == ["0", "1", "2", "3"]


class Keeper(Actor):
    def __init__(self, first=None):
        self.kept = [] if first is None else [first.item()]

    @endpoint
    def keep(self, value):
        self.kept.append(value.item() if type(value) is torch.Tensor else value)
        return self.kept

    @endpoint
    def bump(self, x):
        return x.add_(1)

    @endpoint(explicit_response_port=True)
    def through_port(self, port, x):
        port.send(x.item())

    @endpoint(propagate=lambda x: x.new_empty(2))
    def pair(self, x):
        if x == 3:
            raise LookupError("three")
        return torch.stack([x, torch.tensor(len(self.kept))])

    @endpoint(propagate=lambda: torch.empty((), dtype=torch.int64))
    def pid(self):
        return torch.tensor(os.getpid())

    def unmarked(self, x):
        return -x


class AsyncKeeper(Actor):
    def __init__(self, first):
        self.first = first.clone()

    @endpoint(propagate=torch.empty_like)
    async def add(self, x):
        await asyncio.sleep(0)
        return self.first + x


def test_messages_with_tensors_keep_their_order_among_others(active, gate):
    x = remote(lambda x: gate.wait() or x * 10, propagate=torch.empty_like)(ranks(active))
    keepers = active.spawn("keepers", Keeper, x)
    keepers.keep.broadcast("plain")
    keepers.keep.broadcast(x + 1)
    last = keepers.keep.call("last")
    gate.open()
    assert last.get().item(rows=1, cols=0) == [20, "plain", 21, "last"]


def test_an_actor_has_the_tensor_to_itself_until_it_returns(active):
    keepers, x = active.spawn("keepers", Keeper), ranks(active)
    bumped = keepers.slice(rows=1).bump.call(x)
    x *= 10
    assert [each.item() for each in bumped.get().values()] == [3, 4]
    assert values(x) == [0, 10, 30, 40]
    assert keepers.through_port.choose(x).get() in (0, 10, 30, 40)


def test_rref_gives_what_actors_return_as_distributed_tensors(active):
    keepers, x = active.spawn("keepers", Keeper, torch.zeros(())), ranks(active)
    column = keepers.slice(cols=0).pair.rref(x)
    assert (column.mesh.sizes, values(column)) == ({"rows": 2}, [[0, 1], [2, 1]])
    assert values(keepers.pid.rref()) == list(remote(os.getpid).call().get().values())
    assert values(as_endpoint(keepers.unmarked, propagate=torch.neg).rref(x)) == [0, -1, -2, -3]
    assert values(active.spawn("async", AsyncKeeper, x).add.rref(x)) == [0, 2, 4, 6]
    with pytest.raises(NotImplementedError, match="propagate"):
        keepers.keep.rref(x)


def test_actors_must_be_where_the_tensors_are(active):
    keepers = active.spawn("keepers", Keeper)
    x = ranks(active.slice(rows=0))
    for use in (keepers.keep.call, keepers.pair.rref, lambda x: active.spawn("more", Keeper, x)):
        with pytest.raises(TypeError, match="WRONG_MESH"):
            use(x)
    assert keepers.keep.call(1).get().item(rows=0, cols=0) == [1]


def test_an_error_under_rref_spoils_the_result_and_spares_the_actor(active):
    keepers = active.spawn("keepers", Keeper)
    pairs = keepers.pair.rref(ranks(active))
    assert inspect(pairs, cols=1).tolist() == [1, 0]
    for spoiled in (pairs, keepers.pair.rref(pairs[0])):
        with pytest.raises(RemoteException, match=r'raise LookupError\("three"\)'):
            inspect(spoiled, rows=1, cols=1)
    with pytest.raises(ActorError, match="LookupError: three") as caught:
        keepers.keep.call(pairs[0]).get()
    assert isinstance(caught.value.exception, RemoteException)
    assert keepers.keep.call("alive").get().item(rows=1, cols=1) == ["alive"]


def test_a_stream_does_not_wait_for_an_actor_that_has_ended(mesh, gate, faults):
    class Doomed(Keeper):
        @endpoint
        def die(self):
            gate.wait()
            raise SystemExit("gone")

    proc = mesh.slice(rows=0, cols=0)
    doomed, x = proc.spawn("doomed", Doomed), proc.rank_tensor(())
    doomed.die.broadcast()
    never, called = doomed.pair.rref(x), doomed.keep.call_one(x)
    gate.open()
    with pytest.raises(RemoteException, match=r"doomed.pair\(\) failed: the actor ended"):
        inspect(never)
    with pytest.raises(SupervisionError, match="gone"):
        called.get()
    assert inspect(x + 1) == 1
    faults.take()


def test_a_stream_does_not_wait_for_a_call_that_went_to_nobody(active, faults):
    class Quitter(Keeper):
        @endpoint
        def die(self):
            raise SystemExit("gone")

    quitters, x = active.spawn("quitters", Quitter), ranks(active)
    quitters.slice(rows=0, cols=0).die.broadcast()
    faults.take()
    # A copy of a mesh does not know of the failure, but its process does.
    with pytest.raises(SupervisionError, match="gone"):
        copy.deepcopy(quitters).keep.call(x).get()
    assert values(x + 1) == [1, 2, 3, 4]
