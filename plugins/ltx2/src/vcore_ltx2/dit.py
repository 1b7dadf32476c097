"""LTX-2's diffusion transformer. Its revisions differ by switches in the configuration."""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention
from vcore.embeddings import timestep_features
from vcore.latents import VIDEO, ByStream, Latents
from vcore.layers import AddNorm, FeedForward
from vcore.parallel.tensor import Colwise, TensorPlan
from vcore.parts import DiT
from vcore_ltx2.blocks import Block, Context
from vcore_ltx2.rope import Ropes
from vcore_ltx2.spec import AUDIO, DiTConfig, StreamConfig

SIGNAL = "time_embedding"
# Globs of the parameters that scale everything else, which keep their precision.
FLOAT32 = ("*table",)
_TIME_FEATURES = 256


class TimeModulation(nn.Module):
    def __init__(self, width: int, kinds: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(_TIME_FEATURES, width), nn.Linear(width, width)
        self.out = nn.Linear(width, kinds * width)

    def tensor_plan(self) -> TensorPlan:
        return {"second": Colwise.gathered(self.second), "out": Colwise.gathered(self.out)}

    def forward(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, rows], the modulation [batch, rows, kinds, width] and the embedding [batch, rows, width]."""
        features = timestep_features(timesteps, _TIME_FEATURES).to(self.first.weight.dtype)
        embedding = self.second(F.silu(self.first(features)))
        return self.out(F.silu(embedding)).float().unflatten(-1, (-1, embedding.shape[-1])), embedding.float()


class Ends(nn.Module):
    """One stream's layers before and after the blocks."""

    def __init__(self, config: DiTConfig, stream: StreamConfig) -> None:
        super().__init__()
        width, modulates_text = stream.width, config.cross_attn_mod
        self.gate_time_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier
        self.embed, self.head = nn.Linear(stream.channels, width), nn.Linear(width, stream.channels)
        self.caption = FeedForward(config.caption_channels, width, width) if config.use_prompt_embeddings else None
        self.time = TimeModulation(width, 9 if modulates_text else 6)
        self.prompt_time = TimeModulation(width, 2) if modulates_text and config.use_prompt_adaln_single else None
        self.across_time, self.gate_time = TimeModulation(width, 4), TimeModulation(width, 1)
        self.table, self.add_norm = nn.Parameter(torch.zeros(2, width)), AddNorm(width, 1e-6)

    def context(
        self, own: Tensor, other: Tensor, rows: Tensor | None, texts: Sequence[Tensor], ropes: Ropes
    ) -> tuple[Context, Tensor]:
        """With the time's embedding. `own` and `other` are the two streams' timesteps, [batch, 1]."""
        dtype = self.embed.weight.dtype
        modulation, embedding = self.time(own if rows is None else F.pad(own, (0, 1)))  # The second row is clean.
        across = torch.cat([self.across_time(other)[0], self.gate_time(other * self.gate_time_scale)[0]], 2)
        prompt = self.prompt_time(own)[0] if self.prompt_time else None
        texts = [self.caption(text.to(dtype)) if self.caption else text.to(dtype) for text in texts]
        return Context(modulation, prompt, across, rows, texts, ropes, dtype), embedding

    def velocity(self, x: Tensor, embedding: Tensor, context: Context) -> Tensor:
        shift, scale = (self.table + embedding[:, :, None]).unbind(2)
        return self.head(self.add_norm(x, None, None, 1 + scale, shift, context.rows, context.dtype)[1]).float()


class LTX2DiT(DiT):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.video, self.audio = Ends(config, config.video), Ends(config, config.audio)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def forward(
        self,
        latents: Latents,
        timesteps: Mapping[str, Tensor],
        prompts: Sequence[Mapping[str, Tensor]],
        ropes: Mapping[str, Ropes],
        attention: Attention,
        clean: Tensor | None = None,
        perturbed: Collection[int] = (),
        isolated: bool = False,
    ) -> Latents:
        """The velocities of video [batch, channels, frames, height, width] and audio [batch, channels, length, bins].

        `timesteps` are [batch], from 1000 at noise. `prompts` holds one, and then the negative if `attention` mixes
        them. `clean`, int32 [video tokens], is 1 for those of given images. The last two weaken it, for guidance.
        """
        video, audio, dtype = latents[VIDEO], latents[AUDIO], self.video.embed.weight.dtype
        video_time, audio_time = timesteps[VIDEO][:, None], timesteps[AUDIO][:, None]
        rows = None if clean is None else attention.enter(clean, 0)
        own_ropes = Ropes(attention.enter(ropes[VIDEO].own, 0), attention.enter(ropes[VIDEO].across, 0))
        texts = {name: [prompt[name] for prompt in prompts] for name in (VIDEO, AUDIO)}
        picture, video_embedding = self.video.context(video_time, audio_time, rows, texts[VIDEO], own_ropes)
        sound, audio_embedding = self.audio.context(audio_time, video_time, None, texts[AUDIO], ropes[AUDIO])

        def run(layer: int, x: Latents) -> Latents:
            after = self.blocks[layer](x[VIDEO], x[AUDIO], (picture, sound), attention, layer in perturbed, isolated)
            return ByStream(zip((VIDEO, AUDIO), after, strict=True))

        video_tokens = self.video.embed(attention.enter(video.flatten(2).mT.to(dtype)))
        audio_tokens = self.audio.embed(audio.transpose(1, 2).flatten(2).to(dtype))
        x = ByStream({VIDEO: video_tokens.float(), AUDIO: audio_tokens.float()})
        blocks = [functools.partial(run, layer) for layer in range(len(self.blocks))]
        x = attention.through(blocks, x, {SIGNAL: video_embedding[:, 0]})
        video_out = attention.leave(self.video.velocity(x[VIDEO], video_embedding, picture)).mT.reshape(video.shape)
        audio_out = self.audio.velocity(x[AUDIO], audio_embedding, sound).unflatten(2, (audio.shape[1], -1))
        return ByStream({VIDEO: video_out, AUDIO: audio_out.transpose(1, 2)})
