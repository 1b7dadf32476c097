"""Wan's diffusion transformer (arXiv 2503.20314)."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention, Geometry, QKNorm, SelfAttention
from vcore.embeddings import rope_table, timestep_features
from vcore.layers import AddNorm, CrossAttention, FeedForward, HeadNorm
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, SpanningNorm, TensorPlan, feed_forward
from vcore.parts import DiT
from vcore_wan.spec import DiTConfig

TEXT_TOKENS = 512
# Globs of the small parameters that scale everything else, which keep their precision.
FLOAT32 = ("time_*", "*modulation", "*cross_norm.*", "image.norm_*")


@dataclass
class Context:
    """What cross-attention reads: [batch, tokens, width] of text, and of CLIP's view of the image if there is one.

    Wan pads its text with zeros and attends to the padding. All those keys are equal, so the last token here stands
    for `repeats` of them. Keys and values are the same at every step, so inference keeps them in `cache`.
    """

    text: Tensor
    repeats: int
    image: Tensor | None
    cache: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    negative: "Context | None" = None
    """For `Attention.mix`."""


class KeysValues(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.kv = nn.Linear(config.width, 2 * config.width)
        self.norm = HeadNorm(config.num_attention_heads, config.attention_head_dim, config.eps)

    def tensor_plan(self) -> TensorPlan:
        heads = Features(self.kv.in_features, self.norm.heads)
        return {"kv": Colwise(heads, heads), "norm": SpanningNorm(heads)}

    def forward(self, tokens: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if self in context.cache:
            return context.cache[self]
        k, v = self.kv(tokens).chunk(2, -1)
        pair = self.norm(k), v.unflatten(-1, (self.norm.heads, -1)).contiguous()
        if not torch.is_grad_enabled():
            context.cache[self] = pair
        return pair


class Block(nn.Module):
    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__()
        width, heads, head_dim, eps = config.width, config.num_attention_heads, config.attention_head_dim, config.eps
        self.modulation = nn.Parameter(torch.normal(0, width**-0.5, (1, 6, width)))
        self.add_norm = AddNorm(width, eps)

        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = HeadNorm(heads, head_dim, eps), HeadNorm(heads, head_dim, eps)
        self.attend = SelfAttention(layer, heads, head_dim)

        self.cross_norm = nn.LayerNorm(width, eps)
        self.cross_q, self.cross_out = nn.Linear(width, width), nn.Linear(width, width)
        self.cross_q_norm = HeadNorm(heads, head_dim, eps)
        self.text = KeysValues(config)
        self.image = KeysValues(config) if config.image_dim else None
        self.cross_attend = CrossAttention(heads, head_dim)

        self.ffn = FeedForward(width, config.ffn_dim)

    def tensor_plan(self) -> TensorPlan:
        heads = Features(self.out.out_features, self.attend.heads)
        return {
            "qkv": Colwise(heads, heads, heads),
            "cross_q": Colwise(heads),
            **dict.fromkeys(["q_norm", "k_norm", "cross_q_norm"], SpanningNorm(heads)),
            "attend": Heads(heads, "own_heads"),
            "cross_attend": Heads(heads),
            **dict.fromkeys(["out", "cross_out"], Rowwise(heads)),
            **feed_forward(self, "ffn.up", "ffn.down"),
        }

    def self_attention(self, h: Tensor, rope: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(h).unflatten(-1, (3, self.q_norm.heads, -1)).unbind(2)
        return self.out(self.attend(q, k, v, h, attention, QKNorm(self.q_norm, self.k_norm, rope)).flatten(2))

    def cross_attention(self, h: Tensor, context: Context, attention: Attention) -> Tensor:
        q = self.cross_q_norm(self.cross_q(h))
        read = self.cross_attend(q, *self.text(context.text, context), context.repeats)
        if attention.mix and (negative := context.negative):
            unwanted = self.cross_attend(q, *self.text(negative.text, negative), negative.repeats)
            read = attention.mix(read.flatten(2), unwanted.flatten(2)).view(read.shape)
        if self.image is not None:
            read = read + self.cross_attend(q, *self.image(context.image, context))
        return self.cross_out(read.flatten(2))

    def forward(
        self, x: Tensor, time: Tensor, rows: Tensor | None, rope: Tensor, context: Context, attention: Attention
    ) -> Tensor:
        """`x` is float32 [batch, tokens, width]. `time` is [batch, timesteps, 6, width], and `rows` a token's there."""
        add_norm = functools.partial(self.add_norm, rows=rows, dtype=context.text.dtype)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).unbind(2)
        affine = self.cross_norm.weight.view(1, 1, -1), self.cross_norm.bias.view(1, 1, -1)
        x, h = add_norm(x, None, None, 1 + scale, shift)
        x, h = add_norm(x, self.self_attention(h, rope, attention), gate, *affine)
        x, h = add_norm(x, self.cross_attention(h, context, attention), None, 1 + ffn_scale, ffn_shift)
        return add_norm(x, self.ffn(h), ffn_gate)[0]


class ImageEmbedding(nn.Module):
    """`positions` counts the tokens of a first and a last image, if it has embeddings to tell them apart."""

    def __init__(self, features: int, width: int, positions: int | None = None) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(1, positions, features)) if positions else None
        self.norm_in, self.norm_out = nn.LayerNorm(features), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(features, features), nn.Linear(features, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.positions is None else x + self.positions
        hidden = self.up(self.norm_in(x.float()).to(x.dtype))
        return self.norm_out(self.down(F.gelu(hidden)).float()).to(x.dtype)


class WanDiT(DiT):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch = nn.Conv3d(config.in_channels, width, config.patch_size, config.patch_size)
        self.time_in, self.time_out = nn.Linear(config.freq_dim, width), nn.Linear(width, width)
        self.time_modulation = nn.Linear(width, 6 * width)
        self.text = FeedForward(config.text_dim, width, width)
        self.image = ImageEmbedding(config.image_dim, width, config.pos_embed_seq_len) if config.image_dim else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.modulation = nn.Parameter(torch.normal(0, width**-0.5, (1, 2, width)))
        self.add_norm = AddNorm(width, config.eps)
        self.head = nn.Linear(width, config.out_channels * math.prod(config.patch_size))

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def tensor_plan(self) -> TensorPlan:
        return {name: Colwise.gathered(getattr(self, name)) for name in ("time_out", "time_modulation")}

    def context(self, text: Tensor, image: Tensor | None = None) -> Context:
        """From UMT5's [batch, tokens, text_dim], unpadded or zero-padded, and CLIP's [batch, tokens, image_dim]."""
        dtype, padding = self.patch.weight.dtype, TEXT_TOKENS - text.shape[1]
        text = self.text(F.pad(text.to(dtype), (0, 0, 0, min(padding, 1))))
        if self.image is None or image is None:
            return Context(text, max(padding, 1), None)
        return Context(text, max(padding, 1), self.image(image.to(dtype)))

    def rope(self, geometry: Geometry, device: torch.device) -> Tensor:
        spatial = self.config.attention_head_dim // 6
        pairs = self.config.attention_head_dim // 2 - 2 * spatial, spatial, spatial
        return rope_table(geometry.grid, geometry.first_frame, pairs, 10000, device)

    def passes(
        self, x: Tensor, time: Tensor, rows: Tensor | None, rope: Tensor, context: Context, attention: Attention
    ) -> list[Callable[[Tensor], Tensor]]:
        """Each layer as a function of the tokens, which are `x` before the first."""
        inputs = time, rows, rope, context, attention
        return [lambda x, block=block: block(x, *inputs) for block in self.blocks]  # type: ignore[misc]

    def forward(
        self, latents: Tensor, timesteps: Tensor, context: Context, attention: Attention, rope: Tensor | None = None
    ) -> Tensor:
        """The velocity at [batch, channels, frames, height, width]. `timesteps` is [batch] or [batch, frames]."""
        config, geometry = self.config, attention.plan.case.geometry
        (_, ph, pw), (frames, height, width), batch = config.patch_size, geometry.grid, len(latents)

        # Patches do not overlap, so the convolution is a matrix product.
        patches = latents.reshape(batch, -1, frames, height, ph, width, pw).permute(0, 2, 3, 5, 1, 4, 6)
        patches = attention.enter(patches.flatten(4).flatten(1, 3).to(self.patch.weight.dtype))
        # In 16 bits, rounding the three sums of each block would be the largest error of all.
        x = F.linear(patches, self.patch.weight.flatten(1), self.patch.bias).float()
        rope = attention.enter(self.rope(geometry, x.device) if rope is None else rope, 0)
        rows = None
        if timesteps.ndim == 2:
            tokens = torch.arange(frames * height * width, dtype=torch.int32, device=x.device)
            rows = attention.enter(tokens // (height * width), 0)

        time = self.time_out(F.silu(self.time_in(timestep_features(timesteps.view(batch, -1), config.freq_dim))))
        modulation = self.time_modulation(F.silu(time)).unflatten(-1, (6, -1))

        blocks = self.passes(x, modulation, rows, rope, context, attention)
        x = attention.through(blocks, x, {"time_projection": modulation, "time_embedding": time})
        shift, scale = (self.modulation + time[:, :, None]).unbind(2)
        x = attention.leave(self.head(self.add_norm(x, None, None, 1 + scale, shift, rows, patches.dtype)[1]))
        x = x.view(batch, frames, height, width, ph, pw, -1).permute(0, 6, 1, 2, 4, 3, 5)
        return x.reshape(batch, -1, frames, height * ph, width * pw)
