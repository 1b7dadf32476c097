"""diffusers' VAE, run on a few latent frames at a time so that frames come out as they are finished."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import ALONE, Share, exact_convolutions
from vcore.request import Request
from vcore_hunyuan.spec import VAEConfig

# diffusers' windows: 5 latent frames in every 3, which share 4 decoded frames, and tiles 256 pixels a side.
WINDOW, STRIDE, SHARED, TILE = 5, 3, 4, 256


class HunyuanDecoder(nn.Module):
    """Implements `vcore.decoding.Decoder`."""

    tileable = shareable = True

    def __init__(self, checkpoint: Checkpoint, config: VAEConfig, tiling: bool) -> None:
        from diffusers import AutoencoderKLHunyuanVideo

        super().__init__()
        self.config, self.vae = config, build_from(checkpoint, "vae", AutoencoderKLHunyuanVideo.from_config)
        self.vae.encoder = self.vae.quant_conv = None
        self.vae.use_tiling, self.vae.use_framewise_decoding = tiling, False

    def _window(self, latents: Tensor) -> Tensor:
        with exact_convolutions():
            pixels = self.vae.decode((latents / self.config.scaling_factor).to(self.vae.dtype)).sample
        return pixels[0].permute(1, 2, 3, 0)

    def decode(self, latents: Tensor, cache: dict[Any, Any], share: Share = ALONE) -> Iterator[Tensor]:
        # A window's first latent frame decodes to one frame, which the window before has already made.
        continued = "last" in cache
        latents = torch.cat([cache["last"], latents], 2) if continued else latents
        cache["last"] = latents[:, :, -1:]
        starts, tail = range(0, max(latents.shape[2] - 1, 1), STRIDE), None
        fade = torch.arange(SHARED, device=latents.device).view(-1, 1, 1, 1) / SHARED
        windows = share.map(lambda start: self._window(latents[:, :, start : start + WINDOW]), starts)
        for start, window in zip(starts, windows, strict=True):
            frames = window[int(continued or start > 0) :]
            if tail is not None:
                frames[:SHARED] = tail.float().lerp(frames[:SHARED].float(), fade)
            tail = frames[-SHARED:]
            yield frames if start == starts[-1] else frames[:-SHARED]


def working_memory(config: VAEConfig, request: Request, tiling: bool, dtype: torch.dtype) -> int:
    """The bytes that decoding one window takes, beside the weights."""
    latent_frames = min((request.num_frames - 1) // config.temporal_compression_ratio + 1, WINDOW)
    frames, whole = (latent_frames - 1) * config.temporal_compression_ratio + 1, request.height * request.width
    pixels = min(request.height, TILE) * min(request.width, TILE) if tiling else whole
    # The last upsampler holds six tensors of full size, cuDNN's channels-last copies included.
    convolution = 6.5 * config.block_out_channels[1] * frames * pixels * dtype.itemsize
    # The middle block makes its causal mask as booleans, in float32 and in the VAE's precision.
    mask = (latent_frames * pixels // config.spatial_compression_ratio**2) ** 2 * (5 + dtype.itemsize)
    return int(max(convolution, mask) + 3 * frames * whole * (5 * dtype.itemsize + 4))
