"""A diffusion transformer. It knows nothing of backends, precision or parallelism."""

from collections.abc import Sequence

import pydantic
import torch
from torch import Tensor, nn
from vcore.attention import Attention, SelfAttention
from vcore.configs import Config
from vcore.embeddings import rope_table, timestep_features
from vcore.layers import FeedForward, HeadNorm
from vcore.parts import DiT

CHANNELS = 3


class DiTConfig(Config):
    """The checkpoint's transformer/config.json."""

    layers: pydantic.PositiveInt = 2
    heads: pydantic.PositiveInt = 2
    head_dim: int = pydantic.Field(default=64, gt=0, multiple_of=8)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


class Block(nn.Module):
    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(config.width, 3 * config.width), nn.Linear(config.width, config.width)
        self.norm_q, self.norm_k = (HeadNorm(config.heads, config.head_dim, 1e-6) for _ in range(2))
        self.attend = SelfAttention(layer, config.heads, config.head_dim)
        self.ffn = FeedForward(config.width, 2 * config.width)

    def forward(self, x: Tensor, condition: Tensor, rope: Tensor, attention: Attention) -> Tensor:
        hidden = self.norm(x) + condition
        q, k, v = self.qkv(hidden).chunk(3, -1)
        q, k = self.norm_q(q, rope), self.norm_k(k, rope)
        x = x + self.out(self.attend(q, k, v.reshape(q.shape), hidden, attention).flatten(2))
        return x + self.ffn(self.norm(x) + condition)


class ToyDiT(DiT):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config = config
        self.embed, self.head = nn.Linear(CHANNELS, config.width), nn.Linear(config.width, CHANNELS)
        self.condition = FeedForward(config.width + 256, config.width, config.width)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def forward(self, latents: Tensor, timesteps: Tensor, text: Tensor, attention: Attention) -> Tensor:
        """The velocity at [batch, channels, frames, height, width], for timesteps [batch] and text [batch, 256]."""
        geometry, dtype, pairs = attention.plan.case.geometry, self.embed.weight.dtype, self.config.head_dim // 8
        condition = self.condition(torch.cat([timestep_features(timesteps, self.config.width), text], 1).to(dtype))
        # A backend may reorder the tokens and ranks may share them, so every per-token input goes through `enter`.
        x = attention.enter(self.embed(latents.flatten(2).mT.to(dtype)))
        rope = rope_table(geometry.grid, geometry.first_frame, (2 * pairs, pairs, pairs), 10000, x.device)
        rope = attention.enter(rope, 0)

        def blocks(x: Tensor) -> Tensor:
            for block in self.blocks:
                x = block(x, condition[:, None], rope, attention)
            return x

        x = attention.through(blocks, x, {})
        return attention.leave(self.head(x)).mT.reshape(latents.shape).float()
