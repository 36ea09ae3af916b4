"""Torch's operations, modules, autograd and optimizers, against the same code run locally."""

import asyncio
import copy
import os
import threading
from contextlib import nullcontext

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import danaus
from danaus import Tensor, coalescing, fetch_shard, get_active_mesh, inspect, no_mesh, remote
from danaus.actor import Actor, endpoint
from danaus.tensors import _engine
from tensors.operators import shift
from tensors.shards import assert_close, ranks, shards, values


def data(*shape):
    """The same numbers locally and on every proc."""
    return (torch.arange(torch.Size(shape).numel()) * 1.7).sin().view(shape)


def written_through_views():
    x = data(3, 4)
    x[1] = 5
    x.t()[0].mul_(2)
    x[[0, 2], 1:3] += 1
    return x, x.diagonal(), x.expand(2, 3, 4), x.as_strided((2, 2), (1, 2), 3)


def reshaped_in_place():
    x, out, other = data(2, 1, 3), torch.empty(0), torch.empty(1)
    x.squeeze_(1).t_()
    torch.add(x, 1, out=out)
    other.set_(x).add_(1)
    return x, out, other, data(3) @ data(3, 2)


def other_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return torch.full((2,), 0.1), torch.arange(3) / 2
    finally:
        torch.set_default_dtype(torch.float32)


def inferred():
    x = data(2, 3)
    with torch.inference_mode():
        return functional.linear(x, x).t().contiguous(), x[0], x.reshape(6).sum().item()


def autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return data(2, 3) @ data(3, 2)


def second_derivative():
    x = data(4).requires_grad_()
    (first,) = torch.autograd.grad((x**3)[1:].sum(), x, create_graph=True)
    return torch.autograd.grad(first.sum(), x)


def constant_zeros():
    x = data(3).requires_grad_()
    return torch.autograd.grad(x.sgn().sum(), x)


PROGRAMS = {
    "factories": lambda: (torch.eye(2), torch.arange(1, 2, 0.25), torch.arange(1, 2, 0.5)),
    "data": lambda: (torch.tensor([[1, 2]]), torch.as_tensor(0.5), torch.tensor([]), data(0, 2)),
    "from NumPy": lambda: torch.from_numpy(numpy.eye(3)[::2]),
    "from scalars": lambda: torch.tensor([data(2).sum().item(), 1]),
    "promotion": lambda: [torch.arange(3) + number for number in (1, 1.5, True, 1j, 2)],
    "several results": lambda: (*data(2, 3).max(1), *data(6).split(4), *data(2, 2).sort()),
    "lists": lambda: torch._foreach_mul([data(2), torch.cat([data(1), data(2)])], [2.0, 3.0]),
    "views": written_through_views,
    "reshaping": reshaped_in_place,
    "complex": lambda: ((z := torch.fft.rfft(data(6)).conj()) * 2, z, z.imag),
    "linear algebra": lambda: torch.linalg.inv(data(3, 3) + torch.eye(3)).t().reshape(-1),
    "shapes from data": lambda: (data(7)[data(7) > 0], (data(7) > 0).nonzero(), data(3).unique()),
    "values from data": lambda: (data(3).sum().item(), bool(data(2)[1]), data(2).equal(data(2))),
    "default dtype": other_default_dtype,
    "inference mode": inferred,
    "autocast": autocast,
    "second derivative": second_derivative,
    "autograd's constant zeros": constant_zeros,
    "formatting": lambda: float(f"{data(3).sum():.2f}"),
    "function transforms": lambda: torch.vmap(torch.func.grad(torch.sin))(data(3)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_it_gives_locally(mesh, name):
    expected = PROGRAMS[name]()
    with mesh.activate():
        result = PROGRAMS[name]()
    assert_close(inspect(result, rows=1, cols=1), expected)


def test_a_proc_imports_the_module_of_a_custom_operator(mesh):
    with mesh.slice(rows=0, cols=0).activate():
        assert inspect(shift(torch.ones(()))) == 2


def test_a_custom_operator_of_the_script_travels_to_the_procs(active):
    @torch.library.custom_op("danaus_tests::scale", mutates_args=())
    def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    scale.register_fake(lambda x, factor: torch.empty_like(x))
    scale.register_autograd(lambda context, gradient: (scale(gradient, 5), None))
    x = ranks(active).float().requires_grad_()
    y = scale(x, 3)
    y.backward()
    assert (values(y), values(x.grad)) == ([0, 3, 6, 9], [5] * 4)


def test_an_operator_that_the_procs_lack_is_named(active):
    library = torch.library.Library("danaus_tests", "FRAGMENT")
    library.define("unknown(Tensor x) -> Tensor")
    library.impl("unknown", torch.empty_like, "Meta")
    with pytest.raises(danaus.RemoteException, match=r"danaus_tests\.unknown.*`preload`"):
        inspect(torch.ops.danaus_tests.unknown(torch.ones(1)))


def test_a_tensor_has_metadata_but_no_data(active):
    x = torch.ones(2, 3, dtype=torch.float16).t()
    assert isinstance(x, Tensor)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((3, 2), (1, 3), torch.float16, "cpu")
    assert (x.mesh.sizes, x.stream) == (active.sizes, danaus.get_active_stream())
    assert "torch.float16 of shape [3, 2]" in repr(x)
    with pytest.raises(TypeError, match="inspect"):
        x.tolist()


def test_meshes_nest_and_no_mesh_is_local(mesh):
    with pytest.raises(ValueError, match="no mesh is active"):
        get_active_mesh()
    with mesh.activate():
        with mesh.slice(rows=1).activate():
            assert torch.ones(1).mesh.sizes == get_active_mesh().sizes == {"cols": 2}
            with no_mesh.activate():
                assert type(torch.ones(1)) is torch.Tensor
        assert torch.ones(1).mesh.sizes == mesh.sizes
    assert type(torch.ones(1)) is torch.Tensor


def test_a_mesh_is_active_only_in_its_own_task_and_thread(mesh):
    kinds = []

    async def main():
        entered, seen = asyncio.Event(), asyncio.Event()

        async def activates():
            with mesh.activate():
                entered.set()
                await seen.wait()
                thread = threading.Thread(target=lambda: kinds.append(type(torch.ones(1))))
                thread.start()
                thread.join()
                return await fetch_shard(torch.ones(1) * 2)

        task = asyncio.create_task(activates())
        await entered.wait()
        kinds.append(type(torch.ones(1)))
        seen.set()
        return await task

    assert asyncio.run(main()).tolist() == [2]
    assert kinds == [torch.Tensor, torch.Tensor]


def test_ranks_know_their_coordinates(mesh):
    by_dim = mesh.rank_tensors()
    assert (values(by_dim["rows"]), values(by_dim["cols"])) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert values(mesh.rank_tensor(("cols", "rows"))) == [0, 2, 1, 3]
    assert by_dim["rows"].mesh.to_table().splitlines()[-1].split() == ["1", "1", "7"]


def test_the_first_activation_sets_the_environment(own_procs):
    procs = own_procs({"gpus": 2, "twins": 2}, env={"CUDA_VISIBLE_DEVICES": "5,3"})
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"]
    with procs.activate():
        found = remote(lambda: [os.environ[name] for name in names]).call().get()
    assert found.item(gpus=1, twins=0) == ["2", "4", "1", "2", "3"]


def test_a_fetch_fills_any_value_with_one_ranks_tensors(active):
    layer, x = nn.Linear(2, 2), ranks(active)
    found = inspect({"x": [x, x], "layer": layer, "text": "kept"}, {"rows": 1}, cols=1)
    assert found["x"][0] is found["x"][1]
    assert (found["x"][0].item(), found["text"]) == (3, "kept")
    assert type(found["layer"].weight) is nn.Parameter
    assert type(inspect(layer.weight)) is torch.Tensor
    assert inspect(torch.ones(1000)[:2]).untyped_storage().nbytes() == 8
    with pytest.raises(ValueError, match="hosts"):
        fetch_shard(x, hosts=0)
    with pytest.raises(IndexError, match="rows"):
        fetch_shard(x, rows=2)


def test_a_value_that_differs_between_ranks_is_refused(active):
    with pytest.raises(RuntimeError, match="gives 0 on rank 0, but 1 on rank 1"):
        ranks(active).item()
    with pytest.raises(RuntimeError, match=r"shape \[0, 1\].* on rank 0, but .*shape \[1, 1\]"):
        ranks(active).view(1).nonzero()
    assert ranks(active).reduce(("rows", "cols")).item() == 6


def test_tensors_in_an_actors_reply_stay_local(active):
    class Source(Actor):
        @endpoint
        def give(self):
            return torch.arange(3)

    reply = active.spawn("source", Source).give.choose().get()
    assert (type(reply), reply.tolist()) == (torch.Tensor, [0, 1, 2])


def test_random_values_differ_by_rank_and_follow_the_controllers_seed(active):
    def draw(seed):
        torch.manual_seed(seed)
        return values(torch.rand(4)) + values(torch.empty(4).uniform_())

    first = draw(1)
    assert len({tuple(each) for each in first + draw(2)}) == 16
    assert draw(1) == first
    own = [values(torch.rand(4, generator=torch.Generator().manual_seed(3))) for _ in range(2)]
    assert own[0] == own[1]


def test_procs_that_are_seeded_follow_their_own_generators(own_procs):
    expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
    with own_procs({"gpus": 2}).activate():
        remote("torch.manual_seed", propagate="inspect")(7)
        assert_close(shards(torch.rand(3)), [expected, expected])


def test_checkpointing_draws_the_same_dropout_again(active):
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(lambda x: functional.dropout(x) * x, x, use_reentrant=False)
    y.sum().backward()
    assert_close(shards(x.grad), shards(2 * y))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
        self.convolution = nn.Sequential(nn.Conv1d(3, 3, 3, bias=False), nn.BatchNorm1d(3))
        for parameter in self.parameters():
            parameter.data = data(*parameter.shape) / 4

    def forward(self, tokens):
        logits = self.convolution(self.attention(self.embedding(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@pytest.mark.parametrize(
    ("make_optimizer", "stays_active"),
    [
        (lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3), True),
        (lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, foreach=True), False),
        (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), False),
    ],
)
def test_a_model_trains_as_it_does_locally(mesh, make_optimizer, stays_active):
    def train(at_first, later):
        with at_first():
            model, tokens = Net().double(), torch.tensor([[0, 1, 2], [4, 4, 3]])
        with later():
            model = copy.deepcopy(model)
            optimizer = make_optimizer(model.parameters())
            for _ in range(3):
                optimizer.zero_grad()
                model(tokens).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
        return dict(model.state_dict())

    state = train(mesh.activate, mesh.activate if stays_active else nullcontext)
    assert_close(inspect(state, cols=1), train(nullcontext, nullcontext))


def test_a_model_on_the_meta_device_is_given_memory_on_the_mesh(active):
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
    assert type(layer.weight) is nn.Parameter
    nn.init.ones_(layer.to_empty(device="cpu").weight)
    assert inspect(layer.weight).tolist() == [[1, 1], [1, 1]]


def test_the_controller_runs_ahead_even_through_an_optimizer(active, gate):
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    remote(gate.wait, propagate="inspect")()
    for _ in range(2):
        layer(torch.ones(2)).sum().backward()
        optimizer.step()
    weight = fetch_shard(layer.weight)
    with pytest.raises(TimeoutError):
        weight.get(timeout=0)
    gate.open()
    assert weight.get().shape == (2, 2)


def test_coalescing_sends_one_message_when_the_outermost_block_ends(own_procs, monkeypatch):
    with own_procs({"gpus": 1}).activate():
        x = torch.zeros(())
        inspect(x)
        sent, send = [], _engine.Engine._send
        engine = x._handle.memory.place.engine
        monkeypatch.setattr(engine, "_send", lambda *args: sent.append(send(engine, *args)))
        with coalescing():
            with coalescing():
                for _ in range(2 * _engine._BATCH_INSTRUCTIONS):
                    x += 1
            remote(lambda x: None, propagate="inspect")(x)
            assert sent == []
        assert len(sent) == 1
        with coalescing():
            assert inspect(x + 1).item() == 2 * _engine._BATCH_INSTRUCTIONS + 1
