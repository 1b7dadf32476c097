"""Step-LLM: a causal transformer whose only sense of position is a bias on attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan
from vcore_stepvideo.spec import LLMConfig


def position_bias(heads: int, tokens: int, device: torch.device) -> Tensor:
    """Causal ALiBi on the square root of the distance, [heads, queries, keys].

    StepFun's code leaves this to a closed kernel. The formula is that of its open Step-1 language models.
    """
    whole = 1 << heads.bit_length() - 1
    exponents = [8 * (h + 1) if h < whole else 4 * (2 * (h - whole) + 1) for h in range(heads)]
    slopes = torch.tensor([2 ** (-exponent / whole) for exponent in exponents], device=device)
    positions = torch.arange(tokens, dtype=torch.float32, device=device)
    distance = positions[:, None] - positions
    return torch.where(distance < 0, -torch.inf, -slopes[:, None, None] * distance.abs().sqrt())


def _normed(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.eps).to(norm.weight.dtype)


class Block(nn.Module):
    def __init__(self, config: LLMConfig) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.ffn_hidden_size + -config.ffn_hidden_size % 256
        self.heads, self.groups = config.num_attention_heads, config.num_attention_groups
        self.first_head = 0
        self.attention_norm, self.ffn_norm = (nn.RMSNorm(width, config.layernorm_epsilon) for _ in range(2))
        self.qkv = nn.Linear(width, width + 2 * self.groups * width // self.heads, False)
        self.out = nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)

    def tensor_plan(self) -> TensorPlan:
        width, hidden = self.out.out_features, Features(self.down.in_features)
        queries, pairs = Features(width, self.groups), Features(self.qkv.out_features - width, self.groups)
        attention = {"": Heads(queries, "heads", "groups"), "qkv": Colwise(queries, pairs), "out": Rowwise(queries)}
        return attention | {"up": Colwise(hidden, hidden), "down": Rowwise(hidden)}

    def attend(self, qkv: Tensor, bias: Tensor) -> Tensor:
        """One text's attention. It is in float32, since the bias would lose too much in 16 bits."""
        tokens, width = len(qkv), self.out.in_features
        q = qkv[:, :width].float().unflatten(1, (self.heads, -1))
        kv = qkv[:, width:].float().unflatten(1, (self.groups, 2, -1))
        k, v = kv.repeat_interleave(self.heads // self.groups, 1).unbind(2)
        bias = bias[self.first_head : self.first_head + self.heads, :tokens, :tokens]
        scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5 + bias
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1).to(qkv.dtype)

    def forward(self, x: Tensor, lengths: list[int], bias: Tensor) -> Tensor:
        """`x` is float32 [tokens, width], and holds texts of `lengths` end to end."""
        texts = self.qkv(_normed(self.attention_norm, x)).split(lengths)
        x = x + self.out(torch.cat([self.attend(qkv, bias) for qkv in texts]))
        gate, value = self.up(_normed(self.ffn_norm, x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class StepLLM(nn.Module):
    def __init__(self, config: LLMConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.embedding = nn.Embedding(config.padded_vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))

    def tensor_plan(self) -> TensorPlan:
        return {"embedding": Colwise.gathered(self.embedding)}

    def forward(self, texts: Sequence[Sequence[int]]) -> list[Tensor]:
        """Each text's float32 [tokens, width]. Joined without padding, they take one pass over the weights."""
        device, lengths = self.embedding.weight.device, [len(ids) for ids in texts]
        x = self.embedding(torch.tensor([token for ids in texts for token in ids], device=device)).float()
        bias = position_bias(self.heads, max(lengths), device)
        for block in self.blocks:
            x = block(x, lengths, bias)
        return list(x.split(lengths))
