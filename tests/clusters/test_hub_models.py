"""Real pretrained models, by name. They are downloaded, so this needs the hub."""

import pytest
from huggingface_hub import hf_hub_download
from transformers import pipeline

from running import QUICK, train

TEXT = "The river runs past the old mill, and the children of the village play beside it.\n"


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_pretrained_model_trains_on_from_its_weights(tmp_path, name):
    try:
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    (tmp_path / "text.txt").write_text(TEXT * 20)
    flags = ("--model", name, "--data", tmp_path / "text.txt", "--replicas", 1, "--steps", 2)
    run = train(tmp_path / "run", *flags, *QUICK)
    # Random weights would give more than 10.
    first = run.of("commit")[0]["loss"]
    assert run.summary["eval_loss"] < first < 7
    (written,) = pipeline("text-generation", str(run.out / "model"))("The", max_new_tokens=2)
    assert written["generated_text"].startswith("The")
