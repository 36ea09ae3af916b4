"""What a finished run hands over: `model/`, the loss on held-out text, and a sample."""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.logging import disable_progress_bar

from danaus.train import files, model
from danaus.train.checkpoints import SaveError

_BYTES = 256
_SAMPLE_TOKENS = 240
_PROMPT_TOKENS = 16
_TEMPERATURE = 0.7


@torch.no_grad()
def evaluate(llama: LlamaForCausalLM, held_out: torch.Tensor, batch_size: int) -> float:
    batches = held_out.split(batch_size)
    return sum(model.loss(llama, batch).item() * len(batch) for batch in batches) / len(held_out)


@torch.no_grad()
def sample(llama: LlamaForCausalLM, prompt: torch.Tensor, seed: int) -> str:
    """The start of `prompt`, and the model's continuation of it."""
    torch.manual_seed(seed)
    # The model has seen no longer sequence, so it writes half of one at a time.
    half = max(llama.config.max_position_embeddings // 2, 1)
    tokens = prompt[:_PROMPT_TOKENS].tolist()
    while len(tokens) < _SAMPLE_TOKENS:
        context = torch.tensor([tokens[-half:]], device=llama.device)
        longer = llama.generate(
            context,
            attention_mask=torch.ones_like(context),
            max_new_tokens=min(half, _SAMPLE_TOKENS - len(tokens)),
            do_sample=True,
            temperature=_TEMPERATURE,
            remove_invalid_values=True,
            suppress_tokens=list(range(_BYTES, llama.config.vocab_size)) or None,
        )
        tokens += longer[0, context.shape[1] :].tolist()
    text = bytes(tokens).decode(errors="replace")
    # It is printed, so it must hold no terminal escapes.
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


def write(llama: LlamaForCausalLM, path: Path) -> None:
    """Puts the model and its tokenizer at `path`, whole. Raises SaveError."""
    disable_progress_bar()
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        llama.save_pretrained(partial)
        _write_tokenizer(partial)
        files.flush_folder(partial)
        files.remove_folder(path)
        partial.rename(path)
        files.flush(path.parent)
    except (OSError, SafetensorError) as error:
        raise SaveError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_tokenizer(folder: Path) -> None:
    """One whose tokens are a text's UTF-8 bytes."""
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    files.write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}
    )
