"""What a finished run hands over: `model/`, the loss on held-out text, and a sample."""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedModel
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.logging import disable_progress_bar

from danaus._text import printable
from danaus.train import files, model
from danaus.train.checkpoints import SaveError
from danaus.train.presets import Preset
from danaus.train.ranks import Ranks

_BYTES = 256
_SAMPLE_BYTES, _SAMPLE_TOKENS = 240, 64
_PROMPT_TOKENS = 16
_TEMPERATURE = 0.7


@torch.no_grad()
def evaluate(
    network: PreTrainedModel, held_out: torch.Tensor, batch_size: int, ranks: Ranks
) -> float:
    """The mean loss, with no dropout. All ranks must call it."""
    total = torch.zeros((), dtype=torch.float64, device=ranks.device)
    network.eval()
    for batch in held_out.split(batch_size):
        own = batch[ranks.rank :: ranks.count]
        # A rank with no share still takes part in the others' collectives.
        total += model.loss(network, own if len(own) else batch[:1]).double() * len(own)
    network.train()
    if ranks.mesh is not None:
        network.reshard()
    ranks.add_up(total)
    return total.item() / len(held_out)


@torch.no_grad()
def sample(
    network: PreTrainedModel, prompt: torch.Tensor, preset: Preset, seq_len: int, seed: int
) -> str:
    """The start of `prompt`, and the model's continuation of it."""
    torch.manual_seed(seed)
    network.eval()
    wanted = _SAMPLE_TOKENS if preset.copy else _SAMPLE_BYTES
    unused = [] if preset.copy else list(range(_BYTES, preset.vocabulary))
    # The model has seen no longer sequence, so it writes half of one at a time.
    half = max(seq_len // 2, 1)
    tokens = prompt[:_PROMPT_TOKENS].tolist()
    while len(tokens) < wanted:
        context = torch.tensor([tokens[-half:]], device=network.device)
        longer = network.generate(
            context,
            attention_mask=torch.ones_like(context),
            max_new_tokens=min(half, wanted - len(tokens)),
            do_sample=True,
            temperature=_TEMPERATURE,
            remove_invalid_values=True,
            suppress_tokens=unused or None,
        )
        tokens += longer[0, context.shape[1] :].tolist()
    if preset.copy is None:
        return printable(bytes(tokens).decode(errors="replace"))
    tokenizer = Tokenizer.from_file(str(preset.copy / model.TOKENIZER / "tokenizer.json"))
    return printable(tokenizer.decode(tokens))


def write(network: PreTrainedModel, preset: Preset, path: Path) -> None:
    """Puts the model and its tokenizer at `path`, whole. Raises SaveError."""
    disable_progress_bar()
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        network.save_pretrained(partial)
        if preset.copy:
            shutil.copytree(preset.copy / model.TOKENIZER, partial, dirs_exist_ok=True)
        else:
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
