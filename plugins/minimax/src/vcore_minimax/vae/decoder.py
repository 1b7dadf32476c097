"""The video decoder: a vision transformer, run on many tiles at once and on a few latent frames at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.decoding import ALONE, Share
from vcore.dense import dense_attention
from vcore.layers import PerHeadNorm
from vcore.request import Request
from vcore_minimax.layers import AddRMSNorm, Gain, SwiGLU, rotation
from vcore_minimax.spec import CLIP_FRAMES, CLIP_LATENTS, LAST_FRAMES, LAST_LATENTS, VAEConfig
from vcore_minimax.vae.tiles import LEAST_OVERLAP, TILE, fade_in, stitch, tile_starts

# ImageNet's, by which the VAE's pixels are normalised.
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOAT32 = ("post_quant_conv.*", "embed.*", "registers", "*norm*", "*.scale?")
# A window is a clip and the start of the next. Each latent frame gives 4 frames, and a clip's first 3 are padding.
_WINDOW, _FRAMES, _PADDING = CLIP_LATENTS + LAST_LATENTS, 4, 3
# Enough tiles to fill the largest GPU.
_BATCH = 14


class Block(nn.Module):
    def __init__(self, config: VAEConfig, width: int) -> None:
        super().__init__()
        self.heads = config.decoder_num_attention_heads
        self.norm1, self.norm2, self.add_norm = Gain(width), Gain(width), AddRMSNorm(width, config.decoder_norm_eps)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.ffn = SwiGLU(width, config.decoder_ffn_mult * width, bias=True)
        self.scale1, self.scale2 = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, turn: Callable[[Tensor], Tensor], zero: Tensor, dtype: torch.dtype) -> Tensor:
        h = self.add_norm(x, None, None, self.norm1(), zero, dtype=dtype)[1]
        q, k, v = self.qkv(h).unflatten(-1, (3, self.heads, -1)).unbind(2)
        h = self.out(dense_attention(turn(q), turn(k), v).flatten(2))
        x, h = self.add_norm(x, h, self.scale1.view_as(zero), self.norm2(), zero, dtype=dtype)
        return self.add_norm(x, self.ffn(h), self.scale2.view_as(zero), dtype=dtype)[0]


class MiniMaxDecoder(nn.Module):
    """Implements `vcore.decoding.Decoder`."""

    shareable = True

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        heads, head_dim = config.decoder_num_attention_heads, config.decoder_attention_head_dim
        self.config, width, channels = config, heads * head_dim, config.latent_channels
        self.post_quant_conv, self.embed = nn.Conv3d(channels, channels, 1), nn.Linear(channels, width)
        self.registers = nn.Parameter(torch.zeros(1, config.decoder_num_register_tokens, width))
        self.blocks = nn.ModuleList(Block(config, width) for _ in range(config.decoder_num_layers))
        self.norm_out = nn.LayerNorm(width, config.decoder_norm_eps)
        self.head = nn.Linear(width, 3 * _FRAMES * config.stride**2)
        turned = int(head_dim * config.decoder_rope_dim_ratio)
        self.qk_norm = PerHeadNorm(heads, head_dim, config.decoder_norm_eps, (turned, head_dim - turned))
        del self.qk_norm.weight

    def finish(self) -> None:
        """Queries and keys have no gain, so the norm gets ones."""
        self.qk_norm.register_buffer("weight", self.head.weight.new_ones(self.qk_norm.head_dim), persistent=False)

    def _turn(self, grid: torch.Size, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Positions span -1 to 1 along each axis of a tile. The tokens after the grid's are not turned."""
        head_dim, count = self.qk_norm.head_dim, self.qk_norm.halves[0] // 6
        positions = torch.cartesian_prod(*((2 * torch.arange(side, device=device) + 1) / side - 1 for side in grid))
        rates = 2 * math.pi / self.config.decoder_rope_theta ** (torch.arange(count, device=device) / count)
        return functools.partial(self.qk_norm, rope=rotation((positions[..., None] * rates).flatten(1), head_dim))

    def _tiles(self, latents: Tensor) -> Tensor:
        """[tiles, frames, h, w, channels] to [tiles, 4 * frames, height, width, 3]."""
        tiles, grid, stride, dtype = len(latents), latents.shape[1:4], self.config.stride, self.head.weight.dtype
        x = self.embed(latents.flatten(1, 3))
        zero, turn = x.new_zeros(1, 1, x.shape[-1]), self._turn(grid, x.device)
        x = torch.cat([x, torch.cat([self.registers, zero], 1).expand(tiles, -1, -1)], 1)
        for block in self.blocks:
            x = block(x, turn, zero, dtype)
        pixels = self.head(self.norm_out(x[:, : grid.numel()]).to(dtype)).view(tiles, *grid, 3, _FRAMES, stride, stride)
        return pixels.permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(tiles, -1, grid[1] * stride, grid[2] * stride, 3)

    def _window(self, latents: Tensor, share: Share) -> Tensor:
        stride = self.config.stride
        side = TILE // stride
        tops, lefts = (tile_starts(length, side, LEAST_OVERLAP // stride) for length in latents.shape[1:3])
        tiles = torch.stack([latents[:, y : y + side, x : x + side] for y, x in itertools.product(tops, lefts)])
        batches = tiles.tensor_split(min(max(math.ceil(len(tiles) / _BATCH), share.size), len(tiles)))
        decoded = [tile for batch in share.map(self._tiles, batches) for tile in batch]
        return stitch(decoded, [y * stride for y in tops], [x * stride for x in lefts])

    def decode(self, latents: Tensor, cache: dict[Any, Any], share: Share = ALONE) -> Iterator[Tensor]:
        """The latents are a whole video's, since its last frames decode differently from any before."""
        mean, std = latents.new_tensor([self.config.latents_mean, self.config.latents_std])
        pixel_mean, pixel_std = latents.new_tensor([PIXEL_MEAN, PIXEL_STD])
        mix = self.post_quant_conv
        latents = F.linear(latents[0].permute(1, 2, 3, 0) * std + mean, mix.weight.flatten(1), mix.bias)
        tail = None
        for start in range(0, len(latents) - LAST_LATENTS, CLIP_LATENTS):
            window = self._window(latents[start : start + _WINDOW], share)
            window = torch.addcmul(2 * pixel_mean - 1, window, 2 * pixel_std)
            frames = window[_PADDING : _PADDING + CLIP_FRAMES]
            if tail is not None:
                fade_in(frames, tail, 0)
            tail = window[-LAST_FRAMES:].clone()
            yield frames
        if tail is not None:
            yield tail


def working_memory(config: VAEConfig, request: Request, dtype: torch.dtype) -> int:
    """The bytes that decoding one window takes, beside the weights."""
    sides = request.height, request.width
    tiles = math.prod(len(tile_starts(side, TILE, LEAST_OVERLAP)) for side in sides)
    pixels = math.prod(min(side, TILE) for side in sides)
    values = min(tiles, _BATCH) * _WINDOW * pixels // config.stride**2
    values *= config.decoder_num_attention_heads * config.decoder_attention_head_dim
    blocks = values * (3 * 4 + (5 + 3 * config.decoder_ffn_mult) * dtype.itemsize)
    return blocks + 3 * _WINDOW * _FRAMES * (tiles * pixels * dtype.itemsize + 3 * 4 * math.prod(sides))
