"""The halves of diffusers' video VAE, and its latent upsampler. Outside them, latents are normalised."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import exact_convolutions
from vcore.request import Request
from vcore_ltx2.spec import VAEConfig

FLOAT32 = ("*latents_mean", "*latents_std")
_FRAMES_A_CHUNK, _PATCH, _TILE = 8, 4, 512


class Statistics(nn.Module):
    """The VAE's means and deviations alone, for the upsampler."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.latents_mean, self.latents_std = nn.Buffer(torch.zeros(channels)), nn.Buffer(torch.ones(channels))


def normalised(latents: Tensor, statistics: Any) -> Tensor:
    return (latents.float() - statistics.latents_mean.view(-1, 1, 1, 1)) / statistics.latents_std.view(-1, 1, 1, 1)


def denormalised(latents: Tensor, statistics: Any) -> Tensor:
    return latents * statistics.latents_std.view(-1, 1, 1, 1) + statistics.latents_mean.view(-1, 1, 1, 1)


def _vae(checkpoint: Checkpoint) -> Any:
    from diffusers import AutoencoderKLLTX2Video

    return build_from(checkpoint, "vae", AutoencoderKLLTX2Video.from_config)


def upsampler(checkpoint: Checkpoint) -> nn.Module:
    from diffusers.models.latent_upscaler import LTX2LatentUpsamplerModel

    def build(config: dict[str, Any]) -> Any:
        model = LTX2LatentUpsamplerModel.from_config(config)
        own = model.config
        if own.temporal_upsample or (own.use_rational_resampler and own.rational_spatial_scale != 2):
            raise ValueError("refining needs the upsampler that doubles height and width, and nothing else")
        return model

    return build_from(checkpoint, "latent_upsampler", build)


class Encoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint, tiling: bool) -> None:
        super().__init__()
        self.vae, self.tiling = _vae(checkpoint), tiling
        self.vae.decoder = None

    def forward(self, pixels: Tensor) -> Tensor:
        """[3, frames, height, width] in -1..1 to [1, channels, t, h, w]. A picture is never tiled."""
        clip, self.vae.use_tiling = pixels[None].to(next(self.parameters())), self.tiling and pixels.shape[1] > 1
        return normalised(self.vae.encode(clip).latent_dist.mode(), self.vae)


class Decoder(nn.Module):
    """Implements `vcore.decoding.Decoder`. It looks ahead in time, so it takes a clip whole."""

    tileable = True

    def __init__(self, checkpoint: Checkpoint, tiling: bool) -> None:
        super().__init__()
        self.vae = _vae(checkpoint)
        self.vae.encoder, self.vae.use_tiling = None, tiling

    def decode(self, latents: Tensor, cache: dict[Any, Any]) -> Iterator[Tensor]:
        with exact_convolutions():
            pixels = self.vae.decode(denormalised(latents, self.vae).to(next(self.parameters()).dtype)).sample
        yield from pixels[0].permute(1, 2, 3, 0).split(_FRAMES_A_CHUNK)


def decoding_memory(config: VAEConfig, request: Request, tiling: bool, dtype: torch.dtype) -> int:
    """An estimate of the bytes beside the weights."""
    whole = request.height * request.width
    area = min(request.height, _TILE) * min(request.width, _TILE) if tiling else whole
    # The last level has half the channels that the config names. A residual block holds about six such tensors.
    last_level = area // _PATCH**2 * config.decoder_block_out_channels[0] // 2
    return request.num_frames * (6 * last_level + 3 * 3 * whole) * dtype.itemsize
