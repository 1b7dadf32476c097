"""A streaming encoder for the Wan2.1 and Wan2.2 VAEs.

Its modules have diffusers' names, because prepared data identifies an encoder by its tensors in the order of theirs.
"""

import itertools
import logging
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore import hopper
from vcore.decoding import encoding_convolutions
from vcore.layers import fuse
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore_wan import names
from vcore_wan.spec import Spec, VAEConfig
from vcore_wan.vae.blocks import FrameAttention, ResBlock, prepare_layers
from vcore_wan.vae.layers import Activate, AlongTime, Cache, Conv, HalveSize, Pending, Pointwise, Sum, with_history

log = logging.getLogger("vcore")


class Downsample(nn.Module):
    def __init__(self, channels: int, halves_time: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": HalveSize(channels)})
        self.time_conv = AlongTime(channels, channels, stride=2) if halves_time else None

    def forward(self, x: Pending, cache: Cache) -> Pending:
        y = self.resample["1"](x.total())
        if self.time_conv is None:
            return y
        # A clip's first frame stays single. Each later pair is read with the frame before it.
        first, window = self not in cache, with_history(y.total(), self, cache)
        return y if first else self.time_conv(window[1:])


class ResidualLevel(nn.Module):
    """Wan2.2 adds a path around each level, which folds frames and pixels into channels and averages those."""

    def __init__(self, blocks: list[ResBlock], downsampler: Downsample | None) -> None:
        super().__init__()
        self.resnets, self.downsampler = nn.ModuleList(blocks), downsampler

    def forward(self, x: Pending, cache: Cache) -> Pending:
        entry = x
        for block in self.resnets:
            x = block(x, cache)
        y, skip = (self.downsampler(x, cache) if self.downsampler else x).total(), entry.total()
        if self.downsampler:
            times = 2 if self.downsampler.time_conv else 1
            skip = F.pad(skip, (0, 0, 0, 0, 0, 0, len(skip) % times, 0))
            skip = skip.view(len(y), times, y.shape[1], 2, y.shape[2], 2, -1).permute(0, 2, 4, 6, 1, 3, 5)
        return Sum(y, skip=skip.reshape(*y.shape, -1).mean(-1))


def _settling(layer: nn.Module, frame: int, chunk: int) -> tuple[int, int]:
    """From which frame a layer's output repeats if its input does from `frame`, and its frames for `chunk` of those."""
    for part in layer.modules():
        if isinstance(part, Conv):
            frame += 2
        elif isinstance(part, AlongTime):
            frame, chunk = math.ceil(frame / 2) + 1, chunk // 2
    return frame, chunk


class Middle(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResBlock(channels, channels) for _ in range(2))
        self.attentions = nn.ModuleList([FrameAttention(channels)])

    def forward(self, x: Pending, cache: Cache) -> Pending:
        return self.resnets[1](self.attentions[0](self.resnets[0](x, cache), cache), cache)


class Body(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self.conv_in, self.down_blocks = Conv(config.out_channels, widths[0]), nn.ModuleList()
        for inputs, outputs, halves_time in zip(widths, widths[1:], [*config.temperal_downsample, None], strict=False):
            pairs = itertools.pairwise([inputs] + [outputs] * config.num_res_blocks)
            blocks = list(itertools.starmap(ResBlock, pairs))
            down = None if halves_time is None else Downsample(outputs, halves_time)
            self.down_blocks.extend(
                [ResidualLevel(blocks, down)] if config.is_residual else filter(None, [*blocks, down])
            )
        self.mid_block = Middle(widths[-1])
        self.norm_out, self.conv_out = Activate(widths[-1]), Conv(widths[-1], 2 * config.z_dim)


class WanEncoder(nn.Module):
    """Load float32 weights into it, and then call `prepare`."""

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        self.config, self.encoder = config, Body(config)
        self.quant_conv = Pointwise(2 * config.z_dim, 2 * config.z_dim, 1, 1, 1)

    def prepare(self, dtype: torch.dtype, tries_float16: bool = False) -> None:
        """With `tries_float16`, it computes in `dtype` only what overflows in float16."""
        self.dtype, self.tries_float16 = dtype, tries_float16
        # The Hopper kernel reads 16 channels at a time.
        weight = self.encoder.conv_in.weight
        weight.data = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, -weight.shape[1] % 16))
        prepare_layers(self.encoder, dtype)
        self.quant_conv.prepare(torch.float32)

    @torch.no_grad()
    def encode(self, pixels: Tensor, frames: int) -> Tensor:
        """The mean latents, in float32, of [3, given, height, width] with its last frame repeated up to `frames`."""
        if self.tries_float16:
            latents = torch.cat(list(self._latents(pixels, frames, torch.float16)))
            # An overflow anywhere reaches the latents: a norm turns it into NaN, which no later layer drops.
            if latents.isfinite().all():
                return latents.movedim(-1, 0).contiguous()
            log.info("the VAE's encoder overflowed in float16, and starts again in float32")
        return torch.cat(list(self._latents(pixels, frames, self.dtype))).movedim(-1, 0).contiguous()

    def settling(self, pixels: Tensor) -> Iterator[Tensor]:
        """As `encode` without an end, a latent frame of [channels, h, w] at a time. It stops once they would repeat."""
        frame, chunk = pixels.shape[1] - 1, self.config.time_stride
        for layer in (self.encoder.conv_in, *self.encoder.down_blocks, self.encoder.mid_block, self.encoder.conv_out):
            frame, chunk = _settling(layer, frame, chunk)
        done = 0
        for dtype in [torch.float16] * self.tries_float16 + [self.dtype]:
            for latent in itertools.islice(
                self._latents(pixels, frame * self.config.time_stride + 1, dtype), done, None
            ):
                if dtype != self.dtype and not latent.isfinite().all():
                    break
                done += 1
                yield latent[0].movedim(-1, 0)
            else:
                return

    def _patches(self, pixels: Tensor, frames: range, dtype: torch.dtype) -> Tensor:
        patch = self.config.patch_size or 1
        x = torch.stack([pixels[:, min(frame, pixels.shape[1] - 1)] for frame in frames]).to(dtype)
        x = x.unflatten(3, (-1, patch)).unflatten(2, (-1, patch)).permute(0, 2, 4, 1, 5, 3).flatten(3)
        return F.pad(x, (0, -x.shape[-1] % 16)).contiguous()

    def _latents(self, pixels: Tensor, frames: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """One latent frame at a time. A layer reaches back only so far, so on a still input its output comes to repeat.

        From then on that frame stands in for the layer and for all before it.
        """
        body, stride = self.encoder, self.config.time_stride
        layers, cache = [*body.down_blocks, body.mid_block], Cache()
        settled: Tensor | None = None
        start = _settling(body.conv_in, pixels.shape[1] - 1, stride)
        for number in range((frames - 1) // stride + 1):
            if settled is None:
                chunk = range(max((number - 1) * stride + 1, 0), number * stride + 1)
                x = body.conv_in(with_history(self._patches(pixels, chunk, dtype), self, cache))
            else:
                x = Sum(settled)
            frame, count = start
            for layer in list(layers):
                x, (frame, count) = layer(x, cache), _settling(layer, frame, count)
                if layer is layers[0] and number * count >= frame:
                    settled, start = x.total()[-1:].repeat(count, 1, 1, 1), (frame, count)
                    del layers[0]
            moments = body.conv_out(body.norm_out.window(x, cache, False)).total()
            yield self.quant_conv(moments.float()).total()[..., : self.config.z_dim]


def vae_encoder(spec: Spec, runtime: Runtime) -> Part:
    dtype = spec.options.encoder_dtype()
    # Beside a 16-bit DiT a float32 encoder multiplies with ten bits anyway, as float16 does on the Hopper kernel.
    on_kernel = spec.vae.base_dim % 32 == 0 and hopper.available(runtime.device)
    tries_float16 = on_kernel and spec.options.vae_dtype is None and runtime.dtype != torch.float32

    def finish(encoder: WanEncoder) -> None:
        encoder.prepare(dtype, tries_float16)
        fuse(encoder, tries_float16)

    usual = torch.float16 if tries_float16 else dtype
    others = {"original": names.original_encoder(spec.vae)}
    return Weights("vae", WanEncoder(spec.vae), names.VAE_ENCODER, usual, ["*"], finish, others)


def encode_pixels(encoder: WanEncoder, pixels: Tensor, frames: int, runtime: Runtime) -> Tensor:
    with encoding_convolutions(runtime):
        return encoder.encode(pixels.to(runtime.device), frames)


def normalise(latents: Tensor, vae: VAEConfig) -> Tensor:
    mean, std = (latents.new_tensor(x).view(-1, 1, 1, 1) for x in (vae.latents_mean, vae.latents_std))
    return (latents - mean) / std
