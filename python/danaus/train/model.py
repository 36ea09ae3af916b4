"""A transformers model: building it, sharding it, and giving it its first weights."""

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
)

from danaus.train import device, lean, linear
from danaus.train.presets import Preset
from danaus.train.ranks import Ranks, shard, whole

# In the copy of a pretrained model.
TENSORS, TOKENIZER = "tensors.safetensors", "tokenizer"

_INITIAL_DEVIATION = 0.02


def build(preset: Preset, seq_len: int, ranks: Ranks) -> PreTrainedModel:
    """A model whose weights are allocated but unset: they may come from a peer or a checkpoint."""
    with torch.device("meta"):
        model = _pretrained(preset.copy) if preset.copy else llama(preset, seq_len)
    first_names: dict[torch.Tensor, str] = {}
    named = list(model.named_parameters(remove_duplicate=False))
    ties = {name: first for name, p in named if (first := first_names.setdefault(p, name)) != name}
    precision = device.precision(ranks.device)
    is_plain = ranks.device == device.CPU and precision == torch.float32
    if is_plain and linear.pays():
        linear.use_onednn(model)
    for layer in layers_of(model) if preset.recomputes else []:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    # Sharding comes before any memory, so that no rank ever holds the whole model.
    if ranks.mesh is not None:
        policy = MixedPrecisionPolicy()
        if precision != torch.float32:
            policy = MixedPrecisionPolicy(param_dtype=precision, reduce_dtype=torch.float32)
        for module in (*layers_of(model), model):
            fully_shard(module, mesh=ranks.mesh, mp_policy=policy)
    model.to_empty(device=ranks.device)
    for name, first in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
    # Buffers are computed, not learnt.
    if preset.copy:
        _fill(dict(model.named_buffers()), preset.copy, Ranks())
    else:
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(ranks.device)
        if (
            is_plain
            and ranks.mesh is None
            and preset.width <= lean.WIDEST
            and not preset.recomputes
        ):
            model.lean_pass = lean.Pass(model, seq_len)
    return model


def llama(preset: Preset, seq_len: int) -> PreTrainedModel:
    config = LlamaConfig(
        hidden_size=preset.width,
        num_hidden_layers=preset.layers,
        num_attention_heads=preset.heads,
        num_key_value_heads=preset.kv_heads,
        intermediate_size=preset.ffn,
        vocab_size=preset.vocabulary,
        tie_word_embeddings=preset.tied,
        max_position_embeddings=seq_len,
        bos_token_id=None,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


def _pretrained(copy: Path) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(copy, trust_remote_code=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.generation_config = GenerationConfig.from_pretrained(copy)
    return model


def layers_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    """The stack of blocks: the list of modules with the most weights."""
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()))


def load_pretrained(model: torch.nn.Module, copy: Path, ranks: Ranks) -> None:
    _fill(dict(model.named_parameters()), copy, ranks)


def _fill(tensors: Mapping[str, torch.Tensor], copy: Path, ranks: Ranks) -> None:
    with safe_open(copy / TENSORS, "pt") as saved:
        for name, tensor in tensors.items():
            values = saved.get_tensor(name)
            shard(tensor).copy_(ranks.share_of(values) if ranks.count > 1 else values)


def initialize(model: torch.nn.Module, seed: int, ranks: Ranks) -> None:
    """Sets weights that follow from the seed and the kind of device, however they are sharded."""
    generator = torch.Generator(ranks.device).manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            shard(parameter).fill_(1)
        else:
            values = torch.empty(parameter.shape, device=ranks.device).normal_(
                0, _INITIAL_DEVIATION, generator=generator
            )
            shard(parameter).copy_(ranks.share_of(values))


def loss(model: torch.nn.Module, sequences: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy of each token but the first, given those before it."""
    where = next(model.parameters()).device
    if where.type == "cuda":
        # From ordinary memory, the copy would wait for the last step's kernels.
        sequences = sequences.pin_memory().to(where, non_blocking=True)
    inputs, precision = sequences[:, :-1], device.precision(where)
    if where == device.CPU and (lean_pass := getattr(model, "lean_pass", None)):
        logits = lean_pass.logits(inputs)
    else:
        with torch.autocast(where.type, precision) if precision != torch.float32 else nullcontext():
            logits = model(input_ids=inputs, use_cache=False).logits
    labels = sequences[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels)


def fragments(model: PreTrainedModel, count: int) -> list[list[torch.nn.Parameter]]:
    """Runs of whole layers; the embeddings go with the first, and the head with the last."""
    layers = layers_of(model)
    places = {
        parameter: index * count // len(layers)
        for index, layer in enumerate(layers)
        for parameter in layer.parameters()
    }
    groups: list[list[torch.nn.Parameter]] = [[] for _ in range(count)]
    place = 0
    for parameter in model.parameters():
        place = places.get(parameter, place)
        groups[place].append(parameter)
    return groups


def gathered(
    model: PreTrainedModel, preset: Preset, seq_len: int, ranks: Ranks
) -> PreTrainedModel | None:
    """The model, unsharded, in rank 0; if it was sharded, on the CPU. All ranks must call it."""
    if ranks.mesh is None:
        return model
    copy = build(preset, seq_len, Ranks()) if ranks.rank == 0 else None
    for name, parameter in model.named_parameters():
        values = whole(parameter)
        if copy is not None:
            shard(copy.get_parameter(name)).copy_(values)
    return copy


def move_for_inference(model: PreTrainedModel, where: torch.device) -> None:
    """In the type of its passes, since fp32 may not fit beside this rank's shards."""
    if model.device != where:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(where, device.precision(where))
        model.to(where)


def digest(model: torch.nn.Module) -> str:
    """The SHA-256 of all the weights' bytes, in the model's order. All ranks must call it."""
    sha256 = hashlib.sha256()
    for parameter in model.parameters():
        sha256.update(whole(parameter).cpu().numpy().data)
    return sha256.hexdigest()
