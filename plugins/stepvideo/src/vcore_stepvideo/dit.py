"""Step-Video's diffusion transformer (arXiv 2502.10248)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention, QKNorm, SelfAttention
from vcore.embeddings import rope_table, timestep_features
from vcore.layers import AddNorm, CrossAttention, FeedForward, PerHeadNorm
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan, feed_forward
from vcore.parts import DiT
from vcore_stepvideo.spec import DiTConfig

# Globs of the parameters that scale everything else, which keep their precision.
FLOAT32 = ("time_*", "*modulation", "*.norm1.*", "*.norm2.*")
SIGNAL = "modulated_input"
_ROPE_PAIRS = (32, 16, 16)
_TIME_FEATURES = 256


@dataclass
class Context:
    """What cross-attention reads: the first `lengths` rows of each sample of `text`, [batch, rows, width].

    Keys and values are the same at every step, so inference keeps them in `cache`.
    """

    text: Tensor
    lengths: Sequence[int]
    cache: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    negative: "Context | None" = None
    """For `Attention.mix`."""


def _folded(norm: nn.LayerNorm, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and shift that give `norm(x) * (1 + scale) + shift` from a norm without parameters."""
    return norm.weight * (1 + scale), norm.bias * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__()
        width, heads, head_dim = config.width, config.num_attention_heads, config.attention_head_dim
        self.heads = heads
        self.modulation = nn.Parameter(torch.randn(6, width) / width**0.5)
        self.add_norm = AddNorm(width, 1e-5)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        halves = [2 * pairs for pairs in _ROPE_PAIRS]
        self.q_norm, self.k_norm = (PerHeadNorm(heads, head_dim, 1e-6, halves) for _ in range(2))
        self.attend = SelfAttention(layer, heads, head_dim)

        self.cross_q, self.cross_out = nn.Linear(width, width, False), nn.Linear(width, width, False)
        self.cross_kv = nn.Linear(width, 2 * width, False)
        self.cross_q_norm, self.cross_k_norm = PerHeadNorm(heads, head_dim, 1e-6), PerHeadNorm(heads, head_dim, 1e-6)
        self.cross_attend = CrossAttention(heads, head_dim)

        self.ffn = FeedForward(width, 4 * width, bias=False)

    def tensor_plan(self) -> TensorPlan:
        """The fused projections hold each head's parts together."""
        heads, pairs, triples = (Features(count * self.out.out_features, self.heads) for count in (1, 2, 3))
        return {
            "qkv": Colwise(triples),
            "cross_q": Colwise(heads),
            "cross_kv": Colwise(pairs),
            **dict.fromkeys(["", "q_norm", "k_norm", "cross_q_norm", "cross_k_norm", "cross_attend"], Heads(heads)),
            "attend": Heads(heads, "own_heads"),
            **dict.fromkeys(["out", "cross_out"], Rowwise(heads)),
            **feed_forward(self, "ffn.up", "ffn.down"),
        }

    def self_attention(self, h: Tensor, rope: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(h).unflatten(-1, (self.heads, 3, -1)).unbind(3)
        norm = QKNorm(self.q_norm, self.k_norm, rope)
        if attention.backend.in_8_bits:
            return self.out(self.attend(q, k, v, h, attention, norm).flatten(2))
        # Copying v frees the fused projection, which is three times its size.
        (q, k), v = norm(q, k), v.contiguous()
        return self.out(self.attend(q, k, v, h, attention).flatten(2))

    def keys_values(self, context: Context) -> tuple[Tensor, Tensor]:
        if self in context.cache:
            return context.cache[self]
        k, v = self.cross_kv(context.text).unflatten(-1, (self.heads, 2, -1)).unbind(3)
        pair = self.cross_k_norm(k), v.contiguous()
        if not torch.is_grad_enabled():
            context.cache[self] = pair
        return pair

    def _read(self, q: Tensor, context: Context) -> Tensor:
        k, v = self.keys_values(context)
        if min(context.lengths) == k.shape[1]:
            return self.cross_attend(q, k, v).flatten(2)
        # A call for each sample keeps the fast kernels, which take no mask.
        reads = [self.cross_attend(q[i, None], k[i, None, :n], v[i, None, :n]) for i, n in enumerate(context.lengths)]
        return torch.cat(reads).flatten(2)

    def cross_attention(self, x: Tensor, context: Context, attention: Attention) -> Tensor:
        q = self.cross_q_norm(self.cross_q(x.to(context.text.dtype)).unflatten(-1, (self.heads, -1)))
        read = self._read(q, context)
        if attention.mix and context.negative:
            read = attention.mix(read, self._read(q, context.negative))
        return self.cross_out(read)

    def forward(self, x: Tensor, time: Tensor, rope: Tensor, context: Context, attention: Attention) -> Tensor:
        """`x` is float32 [batch, tokens, width], and `time` is [batch, 1, 6, width]."""
        add_norm = functools.partial(self.add_norm, dtype=context.text.dtype)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).unbind(2)
        # Each result takes the place of its input, so that as few token-sized tensors as possible are alive.
        h = add_norm(x, None, None, *_folded(self.norm1, scale, shift))[1]
        h = self.self_attention(h, rope, attention)
        x = add_norm(x, h, gate)[0]
        h = self.cross_attention(x, context, attention)
        x, h = add_norm(x, h, None, *_folded(self.norm2, ffn_scale, ffn_shift))
        h = self.ffn(h)
        return add_norm(x, h, ffn_gate)[0]


class StepVideoDiT(DiT):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch = nn.Conv2d(config.in_channels, width, 1)
        self.time_in, self.time_out = nn.Linear(_TIME_FEATURES, width), nn.Linear(width, width)
        self.time_modulation = nn.Linear(width, 6 * width)
        self.text = FeedForward(config.caption_channels[0], width, width)
        self.clip = nn.Linear(config.caption_channels[1], width)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.modulation = nn.Parameter(torch.randn(2, width) / width**0.5)
        self.add_norm = AddNorm(width, config.norm_eps)
        self.head = nn.Linear(width, config.out_channels)

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def tensor_plan(self) -> TensorPlan:
        return {name: Colwise.gathered(getattr(self, name)) for name in ("time_out", "time_modulation")}

    def context(self, llm: Tensor, clip: Tensor, lengths: Sequence[int] | None = None) -> Context:
        """From Step-LLM's and CLIP's [batch, tokens, channels]. If `llm` is padded, `lengths` counts its real tokens.

        The model attends to all of CLIP's tokens, padding included.
        """
        dtype, lengths = self.patch.weight.dtype, lengths or [llm.shape[1]] * len(llm)
        llm = F.layer_norm(llm[:, : max(lengths)].float(), llm.shape[-1:], eps=self.config.norm_eps)
        text = torch.cat([self.clip(clip.to(dtype)), self.text(llm.to(dtype))], 1)
        return Context(text, [clip.shape[1] + length for length in lengths])

    def forward(self, latents: Tensor, timesteps: Tensor, context: Context, attention: Attention) -> Tensor:
        """The velocity, video minus noise, at [batch, channels, frames, height, width].

        `timesteps` is [batch], and runs from 0 at noise to 1 at video.
        """
        geometry, dtype = attention.plan.case.geometry, self.patch.weight.dtype
        patches = attention.enter(latents.flatten(2).mT.to(dtype))
        # In 16 bits, rounding the three sums of each block would be the largest error of all.
        x = F.linear(patches, self.patch.weight.flatten(1), self.patch.bias).float()
        rope = attention.enter(rope_table(geometry.grid, geometry.first_frame, _ROPE_PAIRS, 10000, x.device), 0)

        time = self.time_out(F.silu(self.time_in(timestep_features(1000 * timesteps[:, None].float(), _TIME_FEATURES))))
        modulation = self.time_modulation(F.silu(time)).unflatten(-1, (6, -1))
        shift, scale = (self.modulation + time[:, :, None]).unbind(2)

        blocks = [lambda x, block=block: block(x, modulation, rope, context, attention) for block in self.blocks]
        signals = {}
        if attention.cache is not None:
            # The published coefficients are for the first block's norm under the head's modulation, not its own.
            first = cast(Block, self.blocks[0])
            signals[SIGNAL] = first.add_norm(x, None, None, *_folded(first.norm1, scale, shift), dtype=dtype)[1]
        x = attention.through(blocks, x, signals)
        x = attention.leave(self.head(self.add_norm(x, None, None, 1 + scale, shift, dtype=dtype)[1]))
        return x.mT.unflatten(2, geometry.grid)
