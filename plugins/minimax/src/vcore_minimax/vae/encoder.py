"""The video encoder, which is diffusers'."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vcore.decoding import encoding_convolutions
from vcore.runtime import Runtime
from vcore_minimax.spec import VAEConfig
from vcore_minimax.vae.decoder import PIXEL_MEAN, PIXEL_STD

# Whatever the request's seed, the publisher samples conditions with this one, and rounds them to float16.
_SEED = 42


def build(config: VAEConfig) -> nn.Module:
    from diffusers import AutoencoderKLMiniMaxH3

    vae: Any = AutoencoderKLMiniMaxH3(**config.model_dump() | {"decoder_num_layers": 1})
    vae.decoder = vae.post_quant_conv = None
    return vae


def encode(vae: Any, frames: NDArray[np.uint8], runtime: Runtime) -> Tensor:
    """[frames, height, width, 3] to normalised latents, [1, channels, frames, h, w]."""
    pixel_mean, pixel_std = torch.tensor([PIXEL_MEAN, PIXEL_STD], device=runtime.device)
    pixels = torch.tensor(frames, device=runtime.device).float().div_(255).sub_(pixel_mean).div_(pixel_std)
    with encoding_convolutions(runtime):
        posterior = vae.encode(pixels.permute(3, 0, 1, 2)[None]).latent_dist
    latents = posterior.sample(torch.Generator().manual_seed(_SEED)).half().float()
    mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, -1, 1, 1, 1)
    return (latents - mean) / std
