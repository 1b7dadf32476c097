"""The VAE's decoder. Its memory does not grow with the length of the clip."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.decoding import ALONE, Share, exact_convolutions
from vcore.errors import VcoreError
from vcore_stepvideo.spec import CHUNK_LATENTS, VAEConfig
from vcore_stepvideo.vae.layers import CausalConv, FrameConv, GroupNorm, History, Middle, res_blocks


def _doubled(x: Tensor, times: int) -> Tensor:
    """Each pixel twice in height and width, and each frame `times` over."""
    frames, height, width, channels = x.shape
    repeated = x[:, None, :, None, :, None].expand(-1, times, -1, 2, -1, 2, -1)
    return repeated.reshape(times * frames, 2 * height, 2 * width, channels)


def _unfolded(x: Tensor) -> Tensor:
    """Spread each eight channels over 2 x 2 x 2 positions, and drop the first frame."""
    frames, height, width, _ = x.shape
    x = x.unflatten(-1, (-1, 2, 2, 2)).permute(0, 4, 1, 5, 2, 6, 3)
    return x.reshape(2 * frames, 2 * height, 2 * width, -1)[1:]


class DoubleSize(FrameConv):
    def forward(self, x: Tensor, history: History) -> Tensor:
        return self.convolve(_doubled(x, 1))


class DoubleSizeAndTime(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = CausalConv(channels, channels), GroupNorm(groups, channels)
        self.conv2, self.norm2 = CausalConv(channels, channels), GroupNorm(groups, channels)

    def forward(self, x: Tensor, history: History) -> Tensor:
        x = _doubled(x, 2)
        y = self.norm2(self.conv2(self.conv1(x, history), history, self.norm1))
        return F.silu(y.add_(x), inplace=True).add_(x)


class Level(nn.Module):
    """Residual blocks at one resolution, and the doubling that leads to the next. Level 0 is the finest."""

    def __init__(self, config: VAEConfig, level: int) -> None:
        super().__init__()
        widths, groups = config.block_out_channels, config.norm_num_groups
        width = widths[level]
        self.block = res_blocks(widths[min(level + 1, 3)], width, config.num_res_blocks + 1, groups)
        self.upsample = DoubleSizeAndTime(width, groups) if level > 1 else DoubleSize(width, 1, 1) if level else None


class StepVideoDecoder(nn.Module):
    """Its norms and attention span whole frames, so it cannot work in tiles."""

    shareable = True

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        widths, groups = config.block_out_channels, config.norm_num_groups
        self.conv_in = CausalConv(config.z_channels, config.patch_channels)
        self.unpatchify = CausalConv(config.patch_channels, 8 * widths[-1])
        self.mid = Middle(widths[-1], groups)
        levels = [Level(config, level) for level in range(4)]
        self.up = nn.ModuleList(levels)
        self._layers = [layer for level in levels[::-1] for layer in (*level.block, level.upsample) if layer]
        self.norm_out, self.conv_out = GroupNorm(groups, widths[0]), CausalConv(widths[0], 3)

    @torch.no_grad()
    def _chunk(self, x: Tensor) -> Tensor:
        """Latents [3 or 1, h, w, channels] to float32 pixels [17 or 1, height, width, 3]."""
        for conv in (self.conv_in, self.unpatchify):
            x = conv(x, {}) + x.repeat_interleave(conv.conv.out_channels // x.shape[-1], -1)
        history: History = {}
        runs = []
        # From here each frame becomes four, and a whole chunk of those would take several times the memory.
        for run in self.mid(_unfolded(x)).split(1):
            for layer in self._layers:
                run = layer(run, history)
            runs.append(self.conv_out(run, history, self.norm_out))
        return torch.cat(runs)[3:].float()

    def decode(self, latents: Tensor, cache: dict[Any, Any], share: Share = ALONE) -> Iterator[Tensor]:
        """See `vcore.decoding.Decoder`. A chunk's last frame waits for the next chunk, since the two are blended."""
        if self in cache:
            raise VcoreError("Step-Video's decoder blends the frames at each seam, so it needs all latents at once")
        cache[self] = True
        chunks = latents[0].movedim(0, -1).to(self.conv_in.conv.weight.dtype).split(CHUNK_LATENTS)
        held = None

        def exactly(chunk: Tensor) -> Tensor:
            with exact_convolutions():
                return self._chunk(chunk)

        for done, pixels in enumerate(share.map(exactly, chunks), 1):
            if held is not None:
                pixels[:1].lerp_(held, 0.4)
                pixels = torch.cat([held.lerp(pixels[:1], 0.4), pixels])
            pixels, held = (pixels, None) if done == len(chunks) else (pixels[:-1], pixels[-1:].clone())
            yield pixels
