"""Replicas, sharded or not, compute what a few lines of single-process PyTorch do."""

import copy
import dataclasses
import hashlib
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

from danaus.train import linear, model
from danaus.train.data import Data
from danaus.train.presets import PRESETS
from danaus.train.ranks import Ranks
from train import crew


class Plain:
    """The model, the data and one replica's optimizer."""

    def __init__(self, settings):
        self.settings = settings
        self.data = Data(settings.tokens_path, settings.batch_size, settings.seq_len, settings.seed)
        first = model.build(settings.preset, settings.seq_len, Ranks())
        model.initialize(first, settings.seed, Ranks())
        self.model = LlamaForCausalLM(first.config)
        self.model.load_state_dict(first.state_dict())
        self.start = weights(self.model)
        self.adamw = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)

    def step(self, step, numbers):
        steps, warm_up = self.settings.steps, self.settings.steps // 10
        decay = 0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (steps - warm_up))
        share = (step + 1) / warm_up if step < warm_up else decay
        self.adamw.param_groups[0]["lr"] = self.settings.lr * share
        batch = torch.cat([self.data.microbatch(number) for number in numbers])
        loss = self.model(input_ids=batch, labels=batch).loss
        self.adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip or math.inf)
        self.adamw.step()
        return loss.item()


def weights(llama):
    return torch.nn.utils.parameters_to_vector(llama.parameters()).detach()


def assert_same_weights(outcome, expected, start):
    trained = weights(AutoModelForCausalLM.from_pretrained(outcome.settings.model_path))
    assert (trained - expected).norm() < 2e-3 * (expected - start).norm()
    digest = hashlib.sha256(trained.numpy().tobytes()).hexdigest()
    assert [result.digest for result in outcome.results.values()] == [digest] * len(outcome.results)


@pytest.mark.parametrize(
    "flags",
    [
        {"replicas": 3, "steps": 20},
        {"replicas": 2, "steps": 4, "procs": 2, "accumulate": 2, "clip": 0, "eval_every": 1},
        {"replicas": 2, "steps": 4, "exact": True, "microbatches": 5},
    ],
    ids=["one proc", "two procs", "exact"],
)
def test_ddp(tmp_path, flags):
    outcome = crew.train(tmp_path / "run", lr=1e-3, **flags)
    plain, commits = Plain(outcome.settings), outcome.of("commit")
    count = flags.get("microbatches", flags["replicas"] * outcome.settings.accumulate)
    assert len(commits) == flags["steps"]
    for step, commit in enumerate(commits):
        numbers = range(step * count, (step + 1) * count)
        assert sorted(commit["batches"]) == list(numbers)
        assert commit["tokens"] == count * outcome.settings.microbatch_tokens
        assert commit["loss"] == pytest.approx(plain.step(step, numbers), rel=1e-3)
    assert_same_weights(outcome, weights(plain.model), plain.start)
    assert not outcome.of("work_discarded")


@pytest.mark.parametrize(("sync", "procs"), [("diloco", 1), ("diloco", 2), ("localsgd", 1)])
def test_rounds_of_which_the_last_is_short(tmp_path, sync, procs):
    flags = {"replicas": 2, "procs": procs, "steps": 5, "sync": sync, "sync_every": 2}
    count = 3 if sync == "localsgd" else 1
    outcome = crew.train(tmp_path / "run", lr=1e-3, accumulate=count, clip=0.5, **flags)
    first = Plain(outcome.settings)
    replicas = [first, copy.copy(first)]
    replicas[1].model, replicas[1].adamw = copy.deepcopy((first.model, first.adamw))
    shared = first.start.clone()
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.9, nesterov=True)
    if sync == "localsgd":
        outer = torch.optim.SGD([shared], lr=1)
    numbers = iter(range(10 * count))
    for steps in ([0, 1], [2, 3], [4]):
        for replica in replicas:
            torch.nn.utils.vector_to_parameters(shared.clone(), replica.model.parameters())
            for step in steps:
                replica.step(step, [next(numbers) for _ in range(count)])
        shared.grad = shared - sum(weights(replica.model) for replica in replicas) / 2
        outer.step()
    assert [commit["step"] for commit in outcome.of("commit")] == [2, 4, 5]
    assert_same_weights(outcome, shared, first.start)


def test_the_export_is_usable_and_its_loss_is_the_held_out_texts(tmp_path):
    outcome = crew.train(tmp_path / "run", replicas=1, steps=2)
    settings = outcome.settings
    llama = AutoModelForCausalLM.from_pretrained(settings.model_path)
    tokenizer = AutoTokenizer.from_pretrained(settings.model_path)
    text = "Où ?\n\t✓  x ."
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    held_out = Data(settings.tokens_path, 1, settings.seq_len, 0).held_out()
    loss = llama(input_ids=held_out, labels=held_out).loss.item()
    assert outcome.export.eval_loss == pytest.approx(loss, rel=1e-4)
    assert outcome.export.sample[:16] in crew.TEXT
    assert outcome.export.sample.replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.parametrize("name", ["tiny", "small"])
def test_a_preset_counts_its_parameters(name):
    llama = model.build(PRESETS[name], 8, Ranks())
    assert sum(parameter.numel() for parameter in llama.parameters()) == PRESETS[name].parameters


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_fragments_hold_each_parameter_once(tied, count):
    llama = model.build(dataclasses.replace(PRESETS["tiny"], tied=tied), 8, Ranks())
    fragments = model.fragments(llama, count)
    assert all(fragments)
    assert [id(p) for fragment in fragments for p in fragment] == list(map(id, llama.parameters()))
    assert (llama.lm_head.weight is llama.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("length", [1, 5, 8])
def test_the_lean_pass_has_the_logits_and_gradients_of_transformers(tied, length):
    llama = model.build(dataclasses.replace(PRESETS["tiny"], tied=tied), 8, Ranks())
    torch.manual_seed(0)
    for parameter in llama.parameters():
        torch.nn.init.normal_(parameter, parameter.ndim == 1, 0.1)
    tokens = torch.randint(256, (3, length))
    results = [
        [logits, *torch.autograd.grad(logits.sin().mean(), list(llama.parameters()))]
        for logits in (llama.lean_pass.logits(tokens), llama(input_ids=tokens).logits)
    ]
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(results[0][1:], results[1][1:], rtol=1e-3, atol=1e-6)


@pytest.mark.skipif(not linear.pays(), reason="oneDNN's layers are not used on this processor")
@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 7, 5)])
def test_onednn_layers_have_torchs_results_and_gradients(shape):
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(5, 6, bias=False), torch.randn(shape, requires_grad=True)
    fast = copy.deepcopy(plain)
    linear.use_onednn(fast)
    results = []
    for layer in (plain, fast):
        output = layer(inputs)
        results.append([output, *torch.autograd.grad(output.sin().sum(), [inputs, layer.weight])])
    torch.testing.assert_close(*results)
