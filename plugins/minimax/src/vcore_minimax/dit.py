"""MiniMax-H3's diffusion transformer: one sequence of video, conditions, audio and text under one attention.

The residual stream is float32 [1, tokens, width]. Each rank has a share of the video's tokens, and one of the others.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention, QKNorm, SelfAttention
from vcore.dense import dense_attention
from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.layers import PerHeadNorm
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan, feed_forward
from vcore.parts import DiT
from vcore_minimax.layers import AddRMSNorm, Gain, SwiGLU, rotation
from vcore_minimax.layout import Condition, Layout
from vcore_minimax.modulation import Modulation, Row, Tables
from vcore_minimax.spec import AUDIO, PATCH, DiTConfig

SIGNAL = "modulated_input"
# Globs of the parameters that are published in float32, and of those that are needed only once for a schedule.
FLOAT32 = ("video_in.*", "audio_in.*", "video_out.*", "audio_out.*", "modulation.time_*", "modulation.curve")
ON_DEMAND = ("modulation.*",)
_OTHERS = "others"


def patches(latents: Tensor) -> Tensor:
    """[1, channels, frames, height, width] to [frames, height / 2, width / 2, 4 * channels]."""
    cut = latents[0].unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
    return cut.permute(1, 2, 4, 0, 3, 5).flatten(3)


@dataclass(frozen=True)
class Context:
    """What stays the same from step to step: the embedded conditions and text, and this rank's tokens' tables."""

    given: Tensor
    text: Tensor
    rope: Tensor
    rows: Tensor


class _Layer(nn.Module):
    """The weights that the refiner's blocks and the main ones have alike."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        width, heads, head_dim = config.hidden_size, config.num_attention_heads, config.attention_head_dim
        self.norm1, self.norm2, self.add_norm = Gain(width), Gain(width), AddRMSNorm(width, config.norm_eps)
        self.qkv, self.out = nn.Linear(width, 3 * heads * head_dim, False), nn.Linear(heads * head_dim, width, False)
        halves = 6 * config.rope_freq_dim, head_dim - 6 * config.rope_freq_dim
        self.q_norm, self.k_norm = (PerHeadNorm(heads, head_dim, config.qk_norm_eps, halves) for _ in range(2))
        self.ffn = SwiGLU(width, config.ffn_dim, bias=False)

    @property
    def features(self) -> Features:
        return Features(self.out.in_features, self.q_norm.heads)

    def tensor_plan(self) -> TensorPlan:
        heads = self.features
        own = {
            "qkv": Colwise(heads, heads, heads),
            "q_norm": Heads(heads),
            "k_norm": Heads(heads),
            "out": Rowwise(heads),
        }
        return own | feed_forward(self, "ffn.gate", "ffn.value", "ffn.down")

    def project(self, h: Tensor) -> Sequence[Tensor]:
        return self.qkv(h).unflatten(-1, (3, self.q_norm.heads, -1)).unbind(2)


class RefinerBlock(_Layer):
    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        zero = x.new_zeros(1, 1, x.shape[-1])
        h = self.add_norm(x, None, None, self.norm1(), zero, dtype=dtype)[1]
        q, k, v = self.project(h)
        h = self.out(dense_attention(self.q_norm(q), self.k_norm(k), v).flatten(2))
        x, h = self.add_norm(x, h, None, self.norm2(), zero, dtype=dtype)
        return x + self.ffn(h)


class Block(_Layer):
    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__(config)
        self.attend = SelfAttention(layer, config.num_attention_heads, config.attention_head_dim, shares_text=True)

    def tensor_plan(self) -> TensorPlan:
        return {**super().tensor_plan(), "attend": Heads(self.features, "own_heads")}

    def forward(self, x: Tensor, table: Tensor, context: Context, attention: Attention) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = table.split(1)
        rows, dtype = context.rows, attention.plan.case.dtype
        h = self.add_norm(x, None, None, self.norm1() * (1 + scale), shift, rows, dtype)[1]
        norm = QKNorm(self.q_norm, self.k_norm, context.rope)
        h = self.out(self.attend(*self.project(h), h, attention, norm).flatten(2))
        x, h = self.add_norm(x, h, gate, self.norm2() * (1 + ffn_scale), ffn_shift, rows, dtype)
        return self.add_norm(x, self.ffn(h), ffn_gate, rows=rows, dtype=dtype)[0]


class _Sequence:
    """Shows step caches the video apart from the other tokens, without joining them anew for each block."""

    def __init__(self, joint: Tensor, video_tokens: int) -> None:
        self._lengths = [video_tokens, joint.shape[1] - video_tokens]
        self._keep(joint)

    def _keep(self, joint: Tensor) -> None:
        self._joint, self.streams = joint, ByStream(zip((VIDEO, _OTHERS), joint.split(self._lengths, 1), strict=True))

    def run(self, block: nn.Module, arguments: Sequence[object], x: Latents) -> Latents:
        self._keep(block(self._joint if x is self.streams else torch.cat([x[VIDEO], x[_OTHERS]], 1), *arguments))
        return self.streams


class MiniMaxDiT(DiT):
    def __init__(self, config: DiTConfig, curve: Sequence[int] | None = None) -> None:
        super().__init__()
        self.config, width, features = config, config.hidden_size, config.in_channels * PATCH**2
        self.video_in, self.audio_in = nn.Linear(features, width), nn.Linear(config.audio_in_channels, width)
        self.text_in, self.text_norm = nn.Linear(config.text_dim, width), Gain(width)
        self.refiner = nn.ModuleList(RefinerBlock(config) for _ in range(config.num_refiner_layers))
        self.modulation = Modulation(config, curve)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.head_norm, self.add_norm = Gain(width), AddRMSNorm(width, config.final_norm_eps)
        self.video_out, self.audio_out = nn.Linear(width, features), nn.Linear(width, config.audio_in_channels)

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def prepare(self, schedule: Sequence[Sigmas]) -> None:
        """Work out AdaLN for these steps at once. Any other step has to read its weights again."""
        self.modulation.prepare(schedule, lambda name: self.read(f"modulation.{name}"), self.video_in.weight.device)

    def _refined(self, text: Tensor) -> Tensor:
        dtype = self.text_in.weight.dtype
        x = self.text_in(text.to(dtype)).float()
        for block in self.refiner if text.shape[1] else ():
            x = block(x, dtype)
        return F.rms_norm(x, x.shape[-1:], eps=self.config.final_norm_eps) * self.text_norm()

    def context(self, text: Tensor, conditions: Sequence[Condition], layout: Layout, attention: Attention) -> Context:
        """`text` is the encoder's [1, tokens, text_dim], with no padding."""
        config, video_tokens = self.config, math.prod(attention.plan.case.geometry.grid)
        given = [torch.empty(0, config.hidden_size, device=text.device)]
        for condition in conditions:
            given += [] if condition.audio is None else [self.audio_in(condition.audio.flatten(0, 1))]
            given += [] if condition.video is None else [self.video_in(condition.video.flatten(0, 2))]

        def own(x: Tensor) -> Tensor:
            x = x.to(text.device)
            return torch.cat([attention.enter(x[:video_tokens], 0), attention.enter_text(x[video_tokens:], 0)])

        rates = 1 / config.rope_theta ** (torch.arange(config.rope_freq_dim) / config.rope_freq_dim)
        angles = (own(layout.positions)[..., None] * rates.to(text.device)).flatten(1)
        rope = rotation(angles, config.attention_head_dim)
        return Context(torch.cat(given)[None], self._refined(text), rope, own(layout.rows))

    def _normed(self, x: Tensor, gain: Tensor, table: Tensor, row: Row) -> Tensor:
        shift, scale = table[:2, row, None, None]
        return self.add_norm(x, None, None, gain * (1 + scale), shift)[1]

    def _embedded(self, x: Latents, context: Context, attention: Attention) -> _Sequence:
        video = self.video_in(attention.enter(patches(x[VIDEO]).flatten(0, 2)[None]))
        others = [context.given, self.audio_in(x[AUDIO].flatten(1, 2)), context.text]
        others = others if attention.ranks.size == 1 else [attention.enter_text(torch.cat(others, 1))]
        return _Sequence(torch.cat([video, *others], 1), video.shape[1])

    def _blocks(self, sequence: _Sequence, tables: Tables, context: Context, attention: Attention) -> Latents:
        signals = {}
        if attention.cache is not None:
            gain = self.get_submodule("blocks.0.norm1")()
            signals[SIGNAL] = self._normed(sequence.streams[VIDEO], gain, tables.blocks[0], Row.VIDEO)
        pairs = zip(self.blocks, tables.blocks, strict=True)
        blocks = [functools.partial(sequence.run, block, (table, context, attention)) for block, table in pairs]
        return attention.through(blocks, sequence.streams, signals)

    def forward(self, x: Latents, sigmas: Sigmas, context: Context, attention: Attention) -> Latents:
        """The velocity of each stream, noise minus clean. The network itself predicts the opposite."""
        self.prepare([sigmas])
        tables, gain = self.modulation.tables(sigmas, x[VIDEO].device), self.head_norm()
        hidden = self._blocks(self._embedded(x, context, attention), tables, context, attention)
        audio = attention.leave_text(hidden[_OTHERS]).narrow(1, context.given.shape[1], 2 * x[AUDIO].shape[2])
        audio = self.audio_out(self._normed(audio, gain, tables.head, Row.AUDIO))
        video = attention.leave(self.video_out(self._normed(hidden[VIDEO], gain, tables.head, Row.VIDEO)))
        video = video.view(*attention.plan.case.geometry.grid, -1, PATCH, PATCH).permute(3, 0, 1, 4, 2, 5)
        return ByStream({VIDEO: -video.reshape(x[VIDEO].shape), AUDIO: -audio.view_as(x[AUDIO])})
