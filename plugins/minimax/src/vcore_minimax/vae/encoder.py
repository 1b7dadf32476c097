"""The video encoder, which is diffusers'."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vcore.decoding import encoding_convolutions
from vcore.runtime import Runtime
from vcore.stage import Run
from vcore_minimax.spec import VAEConfig
from vcore_minimax.vae.decoder import PIXEL_MEAN, PIXEL_STD

# Whatever the request's seed, the publisher samples conditions with this one, and rounds them to float16.
_SEED = 42


def build(config: VAEConfig) -> nn.Module:
    from diffusers import AutoencoderKLMiniMaxH3

    vae: Any = AutoencoderKLMiniMaxH3(**config.model_dump() | {"decoder_num_layers": 1})
    vae.decoder = vae.post_quant_conv = None
    return vae


def _posterior(vae: Any, pixels: Tensor, runtime: Runtime) -> Any:
    """Of [frames, height, width, 3] in 0..1, which it overwrites."""
    pixel_mean, pixel_std = torch.tensor([PIXEL_MEAN, PIXEL_STD], device=runtime.device)
    with encoding_convolutions(runtime):
        return vae.encode(pixels.sub_(pixel_mean).div_(pixel_std).permute(3, 0, 1, 2)[None]).latent_dist


def _normalised(vae: Any, latents: Tensor) -> Tensor:
    mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, -1, 1, 1, 1)
    return (latents - mean) / std


def encode_pixels(vae: Any, pixels: Tensor, runtime: Runtime) -> Tensor:
    """[3, frames, height, width] in -1..1 to the normalised means, [1, channels, t, h, w]."""
    return _normalised(vae, _posterior(vae, pixels.movedim(0, -1).add(1).div_(2), runtime).mode().float())


def encode_video(pixels: Tensor, run: Run) -> Tensor:
    """A clip to start from."""
    return encode_pixels(run.part("encoder"), pixels, run.runtime)


def encode(vae: Any, frames: NDArray[np.uint8], runtime: Runtime) -> Tensor:
    """[frames, height, width, 3] to normalised latents, [1, channels, frames, h, w]."""
    posterior = _posterior(vae, torch.tensor(frames, device=runtime.device).float().div_(255), runtime)
    return _normalised(vae, posterior.sample(torch.Generator().manual_seed(_SEED)).half().float())
