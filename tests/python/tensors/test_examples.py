"""The examples, each of which compares its loss and gradients with one process's, and the guide."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from danaus import inspect
from tensors.shards import assert_close
from waiting import PATIENCE

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("name", "dim"), [("data_parallel", "dp"), ("tensor_parallel", "tp"), ("pipeline", "pp")]
)
def test_an_example_matches_one_process(mesh, name, dim, capsys):
    torch.manual_seed(0)
    runpy.run_path(ROOT / f"examples/tensors_{name}.py")["main"](mesh.flatten(dim))
    assert re.fullmatch(r"loss \S+ and \d gradients match one process\n", capsys.readouterr().out)


@pytest.mark.slow
def test_the_guide_prints_what_it_says(tmp_path):
    guide = (ROOT / "docs/tensors.md").read_text()
    code, printed = (
        "".join(re.findall(f"(?s)```{kind}\n(.*?)```", guide)) for kind in ("python", "text")
    )
    (tmp_path / "guide.py").write_text(code)
    command = [sys.executable, tmp_path / "guide.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stdout) == (0, printed), done.stderr


@pytest.mark.slow
def test_transformers_llama_runs_unchanged(mesh):
    from transformers import LlamaConfig, LlamaForCausalLM

    def step(model, tokens):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    torch.manual_seed(0)
    with mesh.activate():
        model, tokens = LlamaForCausalLM(config), torch.randint(32, (2, 8))
        result = step(model, tokens)
    assert_close(inspect(result, rows=1), step(*inspect((model, tokens), rows=1)))
