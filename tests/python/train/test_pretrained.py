"""A Hugging Face folder as `--model`. The cluster tests try real ones by name."""

import shutil

import numpy
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    GPT2Config,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from danaus.errors import UsageError
from danaus.train import corpus
from danaus.train.data import Data
from danaus.train.preparation import prepared
from train import crew

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 301}
SHAPE |= {"max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "gpt2": GPT2Config(**SHAPE, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "llama": LlamaConfig(**SHAPE, intermediate_size=48, tie_word_embeddings=True),
}


@pytest.fixture(scope="module")
def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["</s>"], initial_alphabet=alphabet
    )
    backend.train_from_iterator([crew.TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def save(folder, config, tokenizer=None):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "procs"), [("gpt2", 2), ("llama", 1)])
def test_it_trains_from_its_weights_and_tokens(tmp_path, tokenizer, kind, procs):
    first, out = save(tmp_path / "base", CONFIGS[kind], tokenizer), tmp_path / "run"
    flags = {"model": str(tmp_path / "base"), "replicas": 1, "procs": procs, "lr": 1e-2}
    begun = crew.train(out, **flags, steps=4, stop_at=2, eval_every=1)
    tokens = numpy.fromfile(begun.settings.tokens_path, numpy.uint16)
    assert tokens.tolist() == [*tokenizer(crew.TEXT).input_ids, tokenizer.eos_token_id]
    data = Data(begun.settings.tokens_path, 2, 16, 0, token_bytes=2)
    expected = first(input_ids=data.microbatch(0), labels=data.microbatch(0)).loss.item()
    assert begun.of("commit")[0]["loss"] == pytest.approx(expected, rel=1e-5)

    # The run has its own copy.
    shutil.rmtree(tmp_path / "base")
    ended = crew.train(out, resume=True)
    trained = AutoModelForCausalLM.from_pretrained(out / "model")
    assert trained.get_output_embeddings().weight is trained.get_input_embeddings().weight
    loss = trained(input_ids=data.held_out(), labels=data.held_out()).loss.item()
    assert ended.export.eval_loss == pytest.approx(loss, rel=1e-4)
    losses = [event["eval_loss"] for run in (begun, ended) for event in run.of("eval")]
    assert expected > losses[0] > losses[1] > loss
    assert AutoTokenizer.from_pretrained(out / "model")(crew.TEXT) == tokenizer(crew.TEXT)


def test_dropout_changes_no_bit_in_exact_mode(tmp_path, tokenizer):
    save(tmp_path / "base", GPT2Config(**SHAPE), tokenizer)
    flags = {"model": str(tmp_path / "base"), "steps": 2, "exact": True, "microbatches": 2}
    one = crew.train(tmp_path / "one", **flags, replicas=1, eval_every=1)
    two = crew.train(tmp_path / "two", **flags, replicas=2)
    assert one.results[0] == two.results[0] == two.results[1]


def test_weights_that_get_no_gradient_are_left_alone(tmp_path, tokenizer):
    first = save(tmp_path / "base", GPT2Config(**SHAPE, add_cross_attention=True), tokenizer)
    flags = {"model": str(tmp_path / "base"), "steps": 2, "sync": "diloco", "sync_every": 2}
    crew.train(tmp_path / "run", **flags, replicas=2)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    for name, weight in first.named_parameters():
        is_unused = "crossattention" in name or "cross_attn" in name
        assert torch.equal(weight, trained.get_parameter(name)) == is_unused, name


def test_a_long_text_is_cut_where_that_changes_no_token(tokenizer):
    text = crew.TEXT.replace(".\n", ".\n\n  ") * 10
    encode = corpus.Tokenizing(tokenizer.backend_tokenizer, 0, 4)
    tokens = numpy.frombuffer(b"".join(encode(iter([text[:7], text[7:], None]))), numpy.uint32)
    assert tokens.tolist() == [*tokenizer(text).input_ids, 0]


def test_what_cannot_be_trained_is_named_and_leaves_nothing(tmp_path, tokenizer):
    def refusal(name, **flags):
        model = str(tmp_path / name)
        with pytest.raises(UsageError) as error, prepared(tmp_path / "run", model=model, **flags):
            pass
        assert not (tmp_path / "run").exists()
        return str(error.value)

    (tmp_path / "empty").mkdir()
    assert "empty" in refusal("empty")
    BertConfig(**SHAPE, architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "encoder")
    assert "is not a causal language model" in refusal("encoder")
    save(tmp_path / "mute", CONFIGS["gpt2"])
    assert "tokenizer" in refusal("mute")
    save(tmp_path / "whole", CONFIGS["gpt2"], tokenizer)
    assert "--seq-len 65 is more than" in refusal("whole", seq_len=65)
    assert "No such file" in refusal("whole", data=(str(tmp_path / "none.txt"),))
    GPT2Config(**SHAPE | {"num_hidden_layers": 3}).save_pretrained(tmp_path / "whole")
    assert "has no weights for transformer.h.2" in refusal("whole")
