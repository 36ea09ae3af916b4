"""transformers' Llama: building it, sharding it, and giving it its first weights."""

import hashlib

import torch
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from danaus.train import linear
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
    model.to_empty(device="cpu")
    model.tie_weights()
    # Its buffers are computed, not learnt.
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    if linear.pays():
        linear.use_onednn(model)
    if ranks.mesh is not None:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=ranks.mesh)
    return model


def initialize(model: torch.nn.Module, seed: int, ranks: Ranks) -> None:
    """Sets weights that follow from the seed alone, however the model is sharded."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            shard(parameter).fill_(1)
        else:
            values = torch.empty(parameter.shape).normal_(
                0, _INITIAL_DEVIATION, generator=generator
            )
            shard(parameter).copy_(ranks.share_of(values))


def loss(model: torch.nn.Module, sequences: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy of each token but the first, given those before it."""
    logits = model(input_ids=sequences[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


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
    """The model, unsharded, in rank 0. All ranks must call it."""
    if ranks.mesh is None:
        return model
    copy = build(preset, model.config.max_position_embeddings, Ranks()) if ranks.rank == 0 else None
    for name, parameter in model.named_parameters():
        values = whole(parameter)
        if copy is not None:
            shard(copy.get_parameter(name)).copy_(values)
    return copy


def digest(model: torch.nn.Module) -> str:
    """The SHA-256 of all the weights' bytes, in the model's order. All ranks must call it."""
    sha256 = hashlib.sha256()
    for parameter in model.parameters():
        sha256.update(whole(parameter).numpy().data)
    return sha256.hexdigest()
