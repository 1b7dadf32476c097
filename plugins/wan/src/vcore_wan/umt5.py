"""UMT5's encoder (arXiv 2304.09151), under the names of its files. Importing transformers' would take seconds."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from vcore.configs import Config
from vcore.parallel.tensor import Colwise, Features, Rowwise, TensorPlan, feed_forward


class UMT5Config(Config):
    """The defaults are those of transformers' class, which an omitted field means."""

    vocab_size: PositiveInt = 250112
    d_model: PositiveInt = 512
    d_kv: PositiveInt = 64
    d_ff: PositiveInt = 1024
    num_layers: PositiveInt = 8
    num_heads: PositiveInt = 6
    relative_attention_num_buckets: int = Field(32, ge=4)
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: PositiveFloat = 1e-6
    feed_forward_proj: Literal["gated-gelu"] = "gated-gelu"


def _table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)  # type: ignore[no-untyped-call]


def buckets(tokens: int, config: UMT5Config) -> Tensor:
    """[queries, keys]. Each direction has half: one for each short distance, and the rest for ever longer ranges."""
    half = config.relative_attention_num_buckets // 2
    offsets, short = torch.arange(tokens) - torch.arange(tokens)[:, None], half // 2
    distance = offsets.abs()
    reach = (distance.clamp_min(short) / short).log() / math.log(config.relative_attention_max_distance / short)
    long = (short + (reach * (half - short)).long()).clamp_max(half - 1)
    return distance.where(distance < short, long) + half * (offsets > 0)


class BiasedAttention(nn.Module):
    def __init__(self, config: UMT5Config) -> None:
        super().__init__()
        self.head_dim, inner = config.d_kv, config.num_heads * config.d_kv
        self.q, self.k, self.v = (nn.Linear(config.d_model, inner, False) for _ in range(3))
        self.o = nn.Linear(inner, config.d_model, False)
        self.relative_attention_bias = _table(config.relative_attention_num_buckets, config.num_heads)

    def tensor_plan(self) -> TensorPlan:
        count = self.relative_attention_bias.embedding_dim
        heads, bias = Features(self.o.in_features, count), Colwise(Features(count, count))
        return {**dict.fromkeys("qkv", Colwise(heads)), "relative_attention_bias": bias, "o": Rowwise(heads)}

    def forward(self, x: Tensor, buckets: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        logits = q @ k.mT + self.relative_attention_bias(buckets).permute(2, 0, 1)
        return self.o((logits.softmax(-1) @ v).transpose(1, 2).flatten(2))


class GatedFeedForward(nn.Module):
    def __init__(self, config: UMT5Config) -> None:
        super().__init__()
        self.wi_0, self.wi_1 = (nn.Linear(config.d_model, config.d_ff, False) for _ in range(2))
        self.wo = nn.Linear(config.d_ff, config.d_model, False)

    def tensor_plan(self) -> TensorPlan:
        return feed_forward(self, "wi_0", "wi_1", "wo")

    def forward(self, x: Tensor) -> Tensor:
        return self.wo(F.gelu(self.wi_0(x), approximate="tanh") * self.wi_1(x))


class Block(nn.Module):
    def __init__(self, config: UMT5Config) -> None:
        super().__init__()
        branches = {"SelfAttention": BiasedAttention(config), "DenseReluDense": GatedFeedForward(config)}
        self.layer = nn.ModuleList(
            nn.ModuleDict({name: branch, "layer_norm": nn.RMSNorm(config.d_model, config.layer_norm_epsilon)})
            for name, branch in branches.items()
        )

    def forward(self, x: Tensor, buckets: Tensor) -> Tensor:
        (attend, first_norm), (feed, second_norm) = (layer.children() for layer in self.layer)
        x = x + attend(first_norm(x), buckets)
        return x + feed(second_norm(x))


class Stack(nn.Module):
    def __init__(self, config: UMT5Config) -> None:
        super().__init__()
        self.block = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_layer_norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)


class UMT5(nn.Module):
    def __init__(self, config: UMT5Config) -> None:
        super().__init__()
        self.config, self.shared, self.encoder = config, _table(config.vocab_size, config.d_model), Stack(config)

    def tensor_plan(self) -> TensorPlan:
        return {"shared": Colwise.gathered(self.shared)}

    def forward(self, ids: Tensor) -> Tensor:
        """[batch, tokens], with no padding, to [batch, tokens, d_model]."""
        x, table = self.shared(ids), buckets(ids.shape[1], self.config).to(ids.device)
        for block in self.encoder.block:
            x = block(x, table)
        return self.encoder.final_layer_norm(x)
