"""The GRPO example, in short runs. bench/grpo.py shows that long ones learn the task."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from running import die_with_parent
from waiting import PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(6 * PATIENCE)]

EXAMPLE = Path(__file__).parents[3] / "examples/grpo.py"

# All runs are in one program, so that they share its imports and its template.
RUNS = """
import json, runpy, sys
import tokenizers, transformers

example, folder, runs = sys.argv[1:]
words = {word: index for index, word in enumerate([*"0123456789 =", "12", "00"])}
spelling = tokenizers.Tokenizer(tokenizers.models.BPE(words, [("1", "2"), ("0", "0")]))
spelling.decoder = tokenizers.decoders.Fuse()
transformers.PreTrainedTokenizerFast(tokenizer_object=spelling).save_pretrained(folder)
config = transformers.GPT2Config(vocab_size=len(words), n_embd=16, n_layer=1, n_head=2)
transformers.GPT2LMHeadModel(config).save_pretrained(folder)

for flags in json.loads(runs):
    print("NEXT RUN", flush=True)
    sys.argv[1:] = map(str, flags)
    runpy.run_path(example, run_name="__main__")
"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder, short = str(tmp_path_factory.mktemp("model")), ["--steps", 12, "--staleness", 2]
    runs = {
        # With one generator, the run cannot end before that is back.
        "killed": [*short, "--kill", "--generators", 1],
        "calm": [*short, "--learners", 1],
        "folder": ["--model", folder, "--prompt", "{} = ", "--steps", 3, "--staleness", 0],
    }
    done = subprocess.run(
        [sys.executable, "-c", RUNS, EXAMPLE, folder, json.dumps(list(runs.values()))],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=die_with_parent,
    )
    assert done.returncode == 0, done.stdout
    return dict(zip(runs, done.stdout.split("NEXT RUN")[1:], strict=True))


def endings(output):
    return re.findall(r"learner \d: weights (\w+), from samples at most (\d+) steps", output)


def test_a_generator_and_a_learner_are_killed_and_the_weights_are_as_without(outputs):
    killed = outputs["killed"]
    for role in ("generators", "learners"):
        assert f"restarting part 0 of {role}: was killed by SIGKILL" in killed
    ((digest, _),) = endings(outputs["calm"])
    assert [ending[0] for ending in endings(killed)] == [digest, digest]
    assert re.findall(r"step (\d+): exact match", killed) == ["0", "12"]


def test_samples_are_as_old_as_is_allowed_and_no_older(outputs):
    assert {name: max(age for _, age in endings(text)) for name, text in outputs.items()} == {
        "killed": "2",
        "calm": "2",
        "folder": "0",
    }


def test_it_takes_a_hugging_face_model_whose_prompts_differ_in_length(outputs):
    first, second = endings(outputs["folder"])
    assert first == second
