"""A Hugging Face model, as the controller prepares it. No code from the model's files is run.

It is copied into the run directory, so that every host and every resumption has the same one.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from danaus.errors import UsageError
from danaus.train import corpus, files
from danaus.train.model import TENSORS, TOKENIZER, layers_of
from danaus.train.presets import Preset

_SEQ_LEN, _RATE = 1024, 5e-5
_RECOMPUTING_PARAMETERS = 3 * 10**9


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """transformers and the hub raise errors of many kinds."""
    logging.set_verbosity_error()
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UsageError(f"--model {name}: {cause}") from None


def describe(name: str, copy: Path) -> Preset:
    """From its configuration alone; from the run's copy if there is one. Raises UsageError."""
    with _explained(name):
        config = AutoConfig.from_pretrained(
            copy if copy.exists() else name, trust_remote_code=False
        )
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if not (model.can_generate() and _is_causal(config, model)):
            raise UsageError(
                f"--model {name} is not a causal language model: it was saved as "
                f"{', '.join(config.architectures or ['another kind'])}, not {type(model).__name__}"
            )
        text, count = config.get_text_config(), sum(p.numel() for p in model.parameters())
        longest = getattr(text, "max_position_embeddings", None)
        heads = getattr(text, "num_attention_heads", 1)
        return Preset(
            width=text.hidden_size,
            layers=len(layers_of(model)),
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            ffn=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
            vocabulary=text.vocab_size,
            batch_size=1,
            seq_len=min(_SEQ_LEN, longest or _SEQ_LEN),
            lr=_RATE,
            recomputes=count > _RECOMPUTING_PARAMETERS,
            copy=copy,
            counted=count,
            longest=longest,
        )


def _is_causal(config: object, model: torch.nn.Module) -> bool:
    """An encoder has a class for this too, in which each token would see its own label."""
    saved_as = getattr(config, "architectures", None)
    return not saved_as or type(model).__name__ in saved_as


def make_copy(name: str, copy: Path) -> None:
    """Raises UsageError."""
    partial = copy.with_name(f".{copy.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with _explained(name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise UsageError(f"--model {name} has no tokenizer")
            model, loading = AutoModelForCausalLM.from_pretrained(
                name, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
            if missing := sorted(loading["missing_keys"]):
                raise UsageError(f"--model {name} has no weights for {missing[0]}")
            if len(tokenizer) > (rows := len(model.get_input_embeddings().weight)):
                raise UsageError(f"--model {name} has {len(tokenizer)} tokens, and embeds {rows}")
            tensors = dict(model.named_parameters()) | dict(model.named_buffers())
            model.config.save_pretrained(partial)
            model.generation_config.to_json_file(partial / "generation_config.json")
            tokenizer.save_pretrained(partial / TOKENIZER)
            save_file({n: t.detach().contiguous() for n, t in tensors.items()}, partial / TENSORS)
        files.flush_folder(partial / TOKENIZER)
        files.flush_folder(partial)
        partial.rename(copy)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def tokenizing(name: str, preset: Preset) -> corpus.Tokenizing:
    assert preset.copy
    with _explained(name):
        tokenizer = AutoTokenizer.from_pretrained(preset.copy / TOKENIZER, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
    return corpus.Tokenizing(backend, tokenizer.eos_token_id, preset.token_bytes)
