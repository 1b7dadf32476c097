"""The VAE's encoder, which only training needs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore_stepvideo.spec import CHUNK_FRAMES, SPACE_STRIDE, VAEConfig
from vcore_stepvideo.vae.layers import CausalConv, FrameConv, GroupNorm, History, Middle, res_blocks


def _folded(x: Tensor) -> Tensor:
    """Put a zero frame in front, and gather each 2 x 2 x 2 positions into channels."""
    frames, height, width, _ = x.shape
    x = F.pad(x, (0, 0, 0, 0, 0, 0, 1, 0)).reshape((frames + 1) // 2, 2, height // 2, 2, width // 2, 2, -1)
    return x.permute(0, 2, 4, 6, 1, 3, 5).flatten(3)


def _plus_average(y: Tensor, x: Tensor) -> Tensor:
    """`y` plus the means of as many runs of the channels of `x`."""
    return y + x.unflatten(-1, (y.shape[-1], -1)).mean(-1)


class HalveSize(FrameConv):
    def forward(self, x: Tensor, history: History) -> Tensor:
        return self.convolve(F.pad(x, (0, 0, 0, 1, 0, 1)))


class Level(nn.Module):
    """Residual blocks at one resolution, and the halving that leads to the next. Level 0 is the finest."""

    def __init__(self, config: VAEConfig, level: int) -> None:
        super().__init__()
        inputs, width = (config.encoder_stem_channels, *config.block_out_channels)[level : level + 2]
        self.block = res_blocks(inputs, width, config.num_res_blocks, config.norm_num_groups)
        self.downsample = None if level == 3 else CausalConv(width, width, 2) if level else HalveSize(width, 2, 0)


class StepVideoEncoder(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        width, groups = config.block_out_channels[-1], config.norm_num_groups
        self.conv_in = CausalConv(3, config.encoder_stem_channels)
        levels = [Level(config, level) for level in range(4)]
        self.down = nn.ModuleList(levels)
        self._layers = [self.conv_in, *(x for level in levels for x in (*level.block, level.downsample) if x)]
        self.mid, self.norm_out = Middle(width, groups), GroupNorm(groups, width)
        self.patchify = CausalConv(width, config.patch_channels // 8)
        self.conv_out = CausalConv(config.patch_channels, 2 * config.z_channels)

    def _chunk(self, pixels: Tensor) -> Tensor:
        """[17 or 1, height, width, 3] to [3 or 1, h, w, 2 * channels]."""
        history: History = {}
        runs = []
        # Runs of four stay whole through both halvings of time.
        for run in pixels.to(self.conv_in.conv.weight).split(4):
            for layer in self._layers:
                run = layer(run, history)
            runs.append(run)
        history.clear()
        x = F.silu(self.norm_out(self.mid(torch.cat(runs))))
        x = _plus_average(_folded(self.patchify(x, {})), _folded(x))
        return _plus_average(self.conv_out(x, {}), x)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """[batch, 3, frames, height, width] in -1..1 to float32 [batch, 2 * channels, latent frames, h, w].

        The channels are the latents' means, and then the logarithms of their variances.
        """
        shape = list(pixels.shape)
        fits = len(shape) == 5 and shape[1] == 3 and all(shape) and (shape[2] == 1 or shape[2] % CHUNK_FRAMES == 0)
        if not fits or any(side % SPACE_STRIDE for side in shape[3:]):
            raise VcoreError(
                f"the VAE encodes [batch, 3, frames, height, width], with 1 or a multiple of {CHUNK_FRAMES} frames "
                f"and sides that are multiples of {SPACE_STRIDE}, not {shape}"
            )
        clips = [[self._chunk(chunk) for chunk in clip.split(CHUNK_FRAMES)] for clip in pixels.movedim(1, -1)]
        return torch.stack([torch.cat(chunks) for chunks in clips]).movedim(-1, 1).float().contiguous()

    def encode(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Latents as the DiT takes them: the means, or with a CPU `generator` a sample, as StepFun's code gives."""
        mean, log_variance = self(pixels).chunk(2, 1)
        if generator is None:
            return mean
        return mean + (log_variance.clamp(-30, 20) / 2).exp() * torch.randn(mean.shape, generator=generator).to(mean)
