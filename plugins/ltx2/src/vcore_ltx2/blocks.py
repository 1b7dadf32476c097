"""One block of LTX-2's DiT: a half for the video and one for the sound, which read each other.

Residual streams are float32 [batch, tokens, width].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vcore.attention import Attention, QKNorm, SelfAttention
from vcore.layers import FeedForward, Gate
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, SpanningNorm, TensorPlan, feed_forward
from vcore_ltx2.layers import AddRMSNorm, PlainAttention, RotaryNorm
from vcore_ltx2.rope import Ropes
from vcore_ltx2.spec import DiTConfig, StreamConfig

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, QKNorm], Tensor]
"""From queries, keys, values, the input that they were made of, and the norm that is still due."""


@dataclass(frozen=True)
class Context:
    """What every block needs of one stream. A modulation is float32 [batch, rows, kinds, width], added to a table.

    `rows` gives each token's row, where the tokens differ in noise. `texts` holds the prompt, and for NAG the negative.
    """

    modulation: Tensor
    prompt_modulation: Tensor | None
    across_modulation: Tensor
    rows: Tensor | None
    texts: Sequence[Tensor]
    ropes: Ropes
    dtype: torch.dtype


class _Heads(nn.Module):
    """What all three kinds of attention have: the norms before it, and the gate and projection after."""

    def __init__(self, stream: StreamConfig, heads: StreamConfig) -> None:
        super().__init__()
        self.heads, self.features = heads.heads, Features(heads.width, heads.heads)
        self.q_norm, self.k_norm = RotaryNorm(heads.heads, heads.head_dim), RotaryNorm(heads.heads, heads.head_dim)
        self.gate = nn.Linear(stream.width, heads.heads) if stream.gated else None
        self.gated, self.out = Gate(sigmoid=True), nn.Linear(heads.width, stream.width)

    def tensor_plan(self) -> TensorPlan:
        heads, norm = self.features, SpanningNorm(self.features)
        gate = {} if self.gate is None else {"gate": Colwise(Features(self.heads, self.heads))}
        return {"": Heads(heads), "q_norm": norm, "k_norm": norm, "out": Rowwise(heads), **gate}

    def finish(self, read: Tensor, h: Tensor) -> Tensor:
        read = read.flatten(2)
        return self.out(read if self.gate is None else self.gated(read, self.gate(h)))


class OwnAttention(_Heads):
    def __init__(self, stream: StreamConfig) -> None:
        super().__init__(stream, stream)
        self.qkv = nn.Linear(stream.width, 3 * stream.width)

    def tensor_plan(self) -> TensorPlan:
        return {**super().tensor_plan(), "qkv": Colwise(*[self.features] * 3)}

    def forward(self, h: Tensor, rope: Tensor, attend: Attend | None) -> Tensor:
        """Without `attend`, each token reads its own value."""
        q, k, v = self.qkv(h).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return self.finish(attend(q, k, v, h, QKNorm(self.q_norm, self.k_norm, rope)) if attend else v, h)


class OtherAttention(_Heads):
    """To the text, or to the other stream."""

    def __init__(self, stream: StreamConfig, source: StreamConfig, heads: StreamConfig) -> None:
        super().__init__(stream, heads)
        self.q, self.kv = nn.Linear(stream.width, heads.width), nn.Linear(source.width, 2 * heads.width)
        self.attend = PlainAttention()

    def tensor_plan(self) -> TensorPlan:
        return {**super().tensor_plan(), "q": Colwise(self.features), "kv": Colwise(self.features, self.features)}

    def keys(self, source: Tensor, rope: Tensor | None = None) -> Sequence[Tensor]:
        k, v = self.kv(source).chunk(2, -1)
        return self.k_norm(k, rope), v.unflatten(-1, (self.heads, -1))

    def forward(
        self,
        h: Tensor,
        sources: Sequence[Sequence[Tensor]],
        rope: Tensor | None = None,
        mix: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`sources` holds one result of `keys`, or two to `mix`."""
        q = self.q_norm(self.q(h), rope)
        reads = [self.attend(q, k, v) for k, v in sources]
        return self.finish(mix(reads[0].flatten(2), reads[1].flatten(2)).view_as(q) if mix else reads[0], h)


@dataclass
class _Residual:
    """A stream within a block. An update waits for the next norm, so that one kernel does both."""

    x: Tensor
    norm: nn.Module
    context: Context
    update: Tensor | None = None
    gate: Tensor | None = None

    def add(self, update: Tensor, gate: Tensor | None) -> None:
        self.update, self.gate = update, gate

    def normed(self, shift: Tensor, scale: Tensor) -> Tensor:
        self.x, h = self.norm(self.x, self.update, self.gate, 1 + scale, shift, self.context.rows, self.context.dtype)
        self.update = self.gate = None
        return h

    def total(self) -> Tensor:
        return self.norm(self.x, self.update, self.gate, None, None, self.context.rows, self.context.dtype)[0]


class Half(nn.Module):
    """`table` has a shift, a scale and a gate for its own attention, the feed-forward layer and perhaps the text."""

    def __init__(self, config: DiTConfig, stream: StreamConfig, other: StreamConfig) -> None:
        super().__init__()
        width, modulates_text = stream.width, config.cross_attn_mod
        self.table = nn.Parameter(torch.zeros(9 if modulates_text else 6, width))
        self.prompt_table = nn.Parameter(torch.zeros(2, width)) if modulates_text else None
        # A scale and a shift for where the video reads the sound, the same for the reverse, and this half's gate.
        self.across_table = nn.Parameter(torch.zeros(5, width))
        self.add_norm, self.own = AddRMSNorm(width, config.norm_eps), OwnAttention(stream)
        self.text, self.across = OtherAttention(stream, stream, stream), OtherAttention(stream, other, config.audio)
        self.ffn = FeedForward(width, 4 * width, bias=stream.ffn_bias)

    def tensor_plan(self) -> TensorPlan:
        return feed_forward(self, "ffn.up", "ffn.down")

    def _prompts(self, context: Context) -> Sequence[Tensor]:
        if self.prompt_table is None:
            return context.texts
        added = context.prompt_modulation
        shift, scale = (self.prompt_table if added is None else self.prompt_table + added).unbind(-2)
        return [torch.addcmul(shift, text, 1 + scale).to(context.dtype) for text in context.texts]

    def before(self, x: Tensor, context: Context, attend: Attend | None, attention: Attention) -> _Residual:
        """Attention to itself, and to the text."""
        stream = _Residual(x, self.add_norm, context)
        shift, scale, gate, _, _, _, *for_text = (self.table + context.modulation).unbind(2)
        stream.add(self.own(stream.normed(shift, scale), context.ropes.own, attend), gate)
        h = stream.normed(*(for_text[:2] or [torch.zeros_like(shift)] * 2))
        sources = [self.text.keys(text) for text in self._prompts(context)]
        stream.add(self.text(h, sources, mix=attention.mix), for_text[2] if for_text else None)
        return stream

    def for_meeting(self, stream: _Residual) -> tuple[Tensor, Tensor, Tensor]:
        """Its input to where the video reads the sound, its input to the reverse, and its gate."""
        scale, shift, other_scale, other_shift, gate = (self.across_table + stream.context.across_modulation).unbind(2)
        return stream.normed(shift, scale), stream.normed(other_shift, other_scale), gate

    def after(self, stream: _Residual) -> Tensor:
        shift, scale, gate = (self.table[3:6] + stream.context.modulation[:, :, 3:6]).unbind(2)
        stream.add(self.ffn(stream.normed(shift, scale)), gate)
        return stream.total()


class Block(nn.Module):
    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__()
        self.video, self.audio = Half(config, config.video, config.audio), Half(config, config.audio, config.video)
        self.attend, self.attend_audio = (
            SelfAttention(layer, config.video.heads, config.video.head_dim),
            PlainAttention(),
        )

    def tensor_plan(self) -> TensorPlan:
        return {"attend": Heads(self.video.own.features, "own_heads")}

    def _meet(self, video: _Residual, audio: _Residual, attention: Attention) -> None:
        video_reading, video_read, video_gate = self.video.for_meeting(video)
        audio_read, audio_reading, audio_gate = self.audio.for_meeting(audio)
        video_rope, audio_rope = video.context.ropes.across, audio.context.ropes.across
        heard, seen = self.video.across.keys(audio_read, audio_rope), self.audio.across.keys(video_read, video_rope)
        if attention.ranks.size > 1:  # Every rank has the whole sound, which must see the whole video.
            seen = [attention.leave(x) for x in seen]
        video.add(self.video.across(video_reading, [heard], video_rope), video_gate)
        audio.add(self.audio.across(audio_reading, [seen], audio_rope), audio_gate)

    def forward(
        self,
        video: Tensor,
        audio: Tensor,
        contexts: Sequence[Context],
        attention: Attention,
        perturbed: bool = False,
        isolated: bool = False,
    ) -> tuple[Tensor, Tensor]:
        def attend_video(q: Tensor, k: Tensor, v: Tensor, h: Tensor, norm: QKNorm) -> Tensor:
            return self.attend(q, k, v, h, attention, norm)

        def attend_audio(q: Tensor, k: Tensor, v: Tensor, h: Tensor, norm: QKNorm) -> Tensor:
            return self.attend_audio(*norm(q, k), v)

        picture = self.video.before(video, contexts[0], None if perturbed else attend_video, attention)
        sound = self.audio.before(audio, contexts[1], None if perturbed else attend_audio, attention)
        if not isolated:
            self._meet(picture, sound, attention)
        return self.video.after(picture), self.audio.after(sound)
