"""A built-in Llama's pass in fewer operations, for a model so narrow that each one's dispatch
counts. The weights stay in transformers' modules, and the maths is theirs."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from danaus.train import linear

# Each pass copies the weights to join them, and in a wide model dispatch counts for little.
WIDEST = 256


class Pass:
    """For an unsharded model in fp32, on the CPU."""

    def __init__(self, model: PreTrainedModel, seq_len: int) -> None:
        config, body = model.config, model.model
        self._product = linear.product if linear.pays() else functional.linear
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._epsilon = config.rms_norm_eps
        self._ends = body.embed_tokens.weight, body.norm.weight, model.lm_head.weight
        self._layers = [dict(layer.named_parameters()) for layer in body.layers]
        self._cos, sin = body.rotary_emb(body.norm.weight, torch.arange(seq_len)[None])
        # With the sign in here, turning a head's halves is one roll.
        first, second = sin.chunk(2, -1)
        self._sin = torch.cat([-first, second], -1)

    def logits(self, tokens: Tensor) -> Tensor:
        embeddings, norm, head = self._ends
        length = tokens.shape[1]
        cos, sin = self._cos[:, :length], self._sin[:, :length]
        stream = functional.embedding(tokens, embeddings)
        for weights in self._layers:
            stream = stream + self._attend(stream, weights, cos, sin)
            stream = stream + self._feed_forward(stream, weights)
        return self._product(self._normalize(stream, norm), head)

    def _attend(
        self, stream: Tensor, weights: dict[str, Tensor], cos: Tensor, sin: Tensor
    ) -> Tensor:
        size = cos.shape[-1]
        joined = torch.cat([weights[f"self_attn.{part}_proj.weight"] for part in "qkv"])
        heads = self._product(self._normalize(stream, weights["input_layernorm.weight"]), joined)
        heads = heads.unflatten(-1, (-1, size)).transpose(1, 2)
        turning, values = heads.split_with_sizes([self._heads + self._kv_heads, self._kv_heads], 1)
        turned = torch.addcmul(turning * cos, turning.roll(size // 2, -1), sin)
        queries, keys = turned.split_with_sizes([self._heads, self._kv_heads], 1)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        )
        return self._product(mixed.transpose(1, 2).flatten(2), weights["self_attn.o_proj.weight"])

    def _feed_forward(self, stream: Tensor, weights: dict[str, Tensor]) -> Tensor:
        joined = torch.cat([weights["mlp.gate_proj.weight"], weights["mlp.up_proj.weight"]])
        normal = self._normalize(stream, weights["post_attention_layernorm.weight"])
        gate, up = self._product(normal, joined).chunk(2, -1)
        return self._product(functional.silu(gate) * up, weights["mlp.down_proj.weight"])

    def _normalize(self, stream: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(stream, weight.shape, weight, self._epsilon)
