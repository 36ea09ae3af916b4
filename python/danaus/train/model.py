"""transformers' Llama: building it, sharding it, and giving it its first weights."""

import hashlib
from contextlib import nullcontext
from functools import partial

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from danaus.train import device, linear
from danaus.train.presets import Preset
from danaus.train.ranks import Ranks, shard, whole

_INITIAL_DEVIATION = 0.02


def build(preset: Preset, seq_len: int, ranks: Ranks) -> LlamaForCausalLM:
    """A model whose weights are allocated but unset: they may come from a peer or a checkpoint."""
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
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    precision = device.precision(ranks.device)
    if ranks.device == device.CPU and precision == torch.float32 and linear.pays():
        linear.use_onednn(model)
    for layer in model.model.layers if preset.recomputes else []:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    # Sharding comes before any memory, so that no rank ever holds the whole model.
    if ranks.mesh is not None:
        policy = MixedPrecisionPolicy()
        if precision != torch.float32:
            policy = MixedPrecisionPolicy(param_dtype=precision, reduce_dtype=torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=ranks.mesh, mp_policy=policy)
    model.to_empty(device=ranks.device)
    if preset.tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    # Its buffers are computed, not learnt.
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(ranks.device)
    return model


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
    precision = device.precision(where)
    with torch.autocast(where.type, precision) if precision != torch.float32 else nullcontext():
        logits = model(input_ids=sequences[:, :-1], use_cache=False).logits
    labels = sequences[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels)


def fragments(model: LlamaForCausalLM, count: int) -> list[list[torch.nn.Parameter]]:
    """Runs of whole layers; the embeddings go with the first, and the head with the last."""
    layers = model.model.layers
    groups: list[list[torch.nn.Parameter]] = [[] for _ in range(count)]
    groups[0] += model.model.embed_tokens.parameters()
    for index, layer in enumerate(layers):
        groups[index * count // len(layers)] += layer.parameters()
    groups[-1] += model.model.norm.parameters()
    if not model.config.tie_word_embeddings:
        groups[-1] += model.lm_head.parameters()
    return groups


def gathered(model: LlamaForCausalLM, preset: Preset, ranks: Ranks) -> LlamaForCausalLM | None:
    """The model, unsharded, in rank 0; if it was sharded, on the CPU. All ranks must call it."""
    if ranks.mesh is None:
        return model
    copy = build(preset, model.config.max_position_embeddings, Ranks()) if ranks.rank == 0 else None
    for name, parameter in model.named_parameters():
        values = whole(parameter)
        if copy is not None:
            shard(copy.get_parameter(name)).copy_(values)
    return copy


def move_for_inference(model: LlamaForCausalLM, where: torch.device) -> None:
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
