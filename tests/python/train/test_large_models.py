"""What large models on GPUs need, shown on the CPU: sharding first, recomputation and bf16."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from danaus.train import lean, model
from danaus.train.optimizer import Optimizer
from danaus.train.presets import PRESETS
from danaus.train.ranks import Ranks
from train import crew, rigs


class _Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        made = operation(*arguments, **keywords or {})
        if "empty" in operation.__name__ and not made.is_meta:
            self.total += getattr(made, "_local_tensor", made).nbytes
        return made


def test_llama3_8b_is_sharded_before_it_has_memory():
    preset, count = PRESETS["llama3-8b"], 256
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        ranks = Ranks(0, count, init_device_mesh("cpu", (count,)))
        with _Allocations() as allocations:
            llama = model.build(preset, preset.seq_len, ranks)
    finally:
        dist.destroy_process_group()
    assert allocations.total == pytest.approx(4 * preset.parameters / count, rel=0.01)
    assert preset.recomputes and len(llama.model.layers) == 32


def test_recomputation_saves_less_and_changes_no_gradient():
    def backward(recomputes):
        preset = dataclasses.replace(PRESETS["tiny"], width=2 * lean.WIDEST, recomputes=recomputes)
        llama, saved = model.build(preset, 16, Ranks()), []
        model.initialize(llama, 0, Ranks())
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model.loss(llama, torch.arange(34).view(2, 17))
        loss.backward()
        return torch.cat([p.grad.flatten() for p in llama.parameters()]), len(saved)

    (gradient, saved), (recomputed, fewer) = backward(False), backward(True)
    assert torch.equal(gradient, recomputed) and fewer < saved / 4


@pytest.mark.slow
def test_a_tied_model_in_bf16_learns_alike_sharded_or_not(tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "toy", rigs.LIKE_A_LARGE_ONE)

    def losses(name, rig, procs):
        flags = {"model": "toy", "replicas": 1, "steps": 8, "procs": procs}
        outcome = crew.train(tmp_path / name, rig=rig, **flags)
        return [commit["loss"] for commit in outcome.of("commit")] + [outcome.export.eval_loss]

    plain = losses("fp32", rigs.add_a_model_like_a_large_one, 2)
    assert plain[-1] < plain[0] - 0.3
    for procs in (1, 2):
        halved = losses(f"bf16-{procs}", rigs.compute_in_bf16, procs)
        assert halved != plain and halved == pytest.approx(plain, rel=0.01)


def test_an_update_reads_nothing_back_from_a_device(monkeypatch):
    """A tensor on the meta device has no values, so anything that would wait for a GPU raises."""
    calls = []
    monkeypatch.setattr("danaus.train.optimizer.adamw", lambda *a, **k: calls.append((a[5], k)))
    weight = torch.nn.Parameter(torch.empty(4, device="meta"))
    weight.grad = torch.empty_like(weight)
    Optimizer([weight], 10, 1e-3, Ranks()).update(0)
    ((steps, options),) = calls
    assert steps[0].is_meta and options["grad_scale"].is_meta and options["found_inf"].is_meta
