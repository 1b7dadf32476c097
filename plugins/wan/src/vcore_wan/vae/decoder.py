"""A streaming decoder for the Wan2.1 and Wan2.2 VAEs. Its memory does not grow with the length of the clip."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.decoding import ALONE, Share, exact_convolutions
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore_wan import names
from vcore_wan.spec import Spec, VAEConfig
from vcore_wan.vae.blocks import FrameAttention, ResBlock, prepare_layers
from vcore_wan.vae.layers import Activate, AlongTime, Cache, Conv, DoubleSize, Pending, Sum, with_history


class Level(nn.Module):
    """Residual blocks at one resolution, and the doubling that leads to the next."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        doubles_time: bool | None,
        several_frames: bool,
        config: VAEConfig,
        is_int8: bool,
    ) -> None:
        super().__init__()
        widths = [inputs] + [outputs] * (config.num_res_blocks + 1)
        self.blocks = nn.ModuleList(ResBlock(*pair, is_int8, several_frames) for pair in itertools.pairwise(widths))
        self.double_time = AlongTime(outputs, 2 * outputs) if doubles_time else None
        after = outputs if config.is_residual else outputs // 2
        self.double_size = None if doubles_time is None else DoubleSize(outputs, after)
        self.has_shortcut = config.is_residual

    def shortcut(self, x: Tensor, like: Tensor) -> Tensor:
        """Wan2.2's path around a level: repeat the channels, then spread them over the new frames and pixels.

        Pixels that would only be copies are left out, in the form that `DoubleSize` takes.
        """
        times, channels = 2 if self.double_time else 1, like.shape[-1]
        repeats = channels * times * 4 // x.shape[-1]
        copies = math.gcd(repeats, 4)
        x = x[..., None].expand(*x.shape, repeats // copies)
        x = x.reshape(*x.shape[:3], channels, times, 1 if copies == 4 else 2, 2 if copies == 1 else 1)
        return x.permute(0, 4, 5, 6, 1, 2, 3).flatten(0, 1)[-len(like) :].contiguous()

    def forward(self, x: Pending, cache: Cache, first: bool) -> Pending:
        entry = x if self.has_shortcut else None
        for block in self.blocks:
            x = block(x, cache)
        if self.double_size is None:
            return x
        frames = x.total()
        # A clip's first frame stays single, and is no part of the later frames' history here.
        if self.double_time and not first:
            pairs = self.double_time(with_history(frames, self, cache)).total()
            frames = pairs.unflatten(-1, (2, -1)).movedim(3, 1).flatten(0, 1)
        return self.double_size(frames, None if entry is None else self.shortcut(entry.total(), frames))


class WanDecoder(nn.Module):
    """Load float32 weights into it, and then call `prepare`. With `is_int8`, the residual blocks convolve in INT8."""

    tileable = shareable = True

    def __init__(self, config: VAEConfig, is_int8: bool = False) -> None:
        super().__init__()
        self.config = config
        widths = [(config.decoder_base_dim or config.base_dim) * factor for factor in reversed(config.dim_mult)]
        self.post_quant_conv = nn.Conv3d(config.z_dim, config.z_dim, 1)
        self.conv_in = Conv(config.z_dim, widths[0])
        self.middle = nn.ModuleList(
            [
                ResBlock(widths[0], widths[0], is_int8),
                FrameAttention(widths[0]),
                ResBlock(widths[0], widths[0], is_int8),
            ]
        )
        inputs = [widths[0], *(width if config.is_residual else width // 2 for width in widths[:-1])]
        doubles_time = [*reversed(config.temperal_downsample), None]
        several_frames = [any(doubles_time[:level]) for level in range(len(widths))]
        levels = zip(inputs, widths, doubles_time, several_frames, strict=True)
        self.levels = nn.ModuleList(Level(*level, config, is_int8) for level in levels)
        self.norm_out, self.conv_out = Activate(widths[-1]), Conv(widths[-1], config.out_channels)

    def prepare(self, dtype: torch.dtype) -> None:
        prepare_layers(self, dtype)
        # Undoing the latents' normalisation folds into the first layer, which stays in float32.
        weight, bias = self.post_quant_conv.weight.flatten(1), self.post_quant_conv.bias
        self._weight = weight * weight.new_tensor(self.config.latents_std)
        self._bias = F.linear(weight.new_tensor(self.config.latents_mean), weight, bias)

    def _reach(self, level: int) -> int:
        """How many rows away, at a level's resolution, its input can still change a pixel."""
        own = 2 * (self.config.num_res_blocks + 1)
        return own + 1 if level + 1 == len(self.levels) else own + (self._reach(level + 1) + 2) // 2

    def _chunk(self, latent: Tensor, cache: Cache, band: tuple[int, int]) -> Tensor:
        """The pixels of a band of latent rows. Past the attention, each level drops the rows that cannot reach it."""
        first, top, height = not cache, 0, latent.shape[1]
        x = self.conv_in(with_history(latent, self, cache))
        for layer in self.middle:
            x = layer(x, cache)
        for number, level in enumerate(self.levels):
            start, end = (row << number for row in band)
            if band != (0, height):
                low, top = 2 * top, max(start - self._reach(number), 0)
                x = Sum(x.total()[:, top - low : end + self._reach(number) - low].contiguous())
            x = level(x, cache, first)
        pixels = self.conv_out(self.norm_out.window(x, cache, False)).total()[:, start - top : end - top]
        patch = self.config.patch_size or 1
        pixels = pixels.unflatten(-1, (3, patch, patch))
        return pixels.permute(0, 1, 5, 2, 4, 3).flatten(3, 4).flatten(1, 2)

    def decode(self, latents: Tensor, cache: Cache, share: Share = ALONE) -> Iterator[Tensor]:
        """See `vcore.decoding.Decoder`. Each latent frame gives one chunk of frames."""
        frames = F.linear(latents[0].movedim(0, -1).float(), self._weight, self._bias).to(self.conv_in.weight.dtype)
        height, count = frames.shape[1], min(share.size, frames.shape[1])
        bands = list(itertools.pairwise(height * number // count for number in range(count + 1)))
        for latent in frames.split(1):
            with exact_convolutions():
                strips = list(share.map(functools.partial(self._chunk, latent, cache), bands))
            yield strips[0] if count == 1 else torch.cat(strips, 1)


def vae_decoder(spec: Spec, runtime: Runtime) -> Part:
    decoder, dtype = WanDecoder(spec.vae, spec.options.decoder_precision == "int8"), spec.options.decoder_dtype(runtime)
    own, others = names.decoder(spec.vae.is_residual), {"original": names.original_decoder(spec.vae)}
    return Weights("vae", decoder, own, dtype, ["*"], lambda module: module.prepare(dtype), others)
