"""The VAE's encoder, which is diffusers'."""

from typing import Any

import torch
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import encoding_convolutions
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore_wan import names
from vcore_wan.spec import VAEConfig


def vae_encoder(checkpoint: Checkpoint, dtype: torch.dtype) -> Part:
    from diffusers import AutoencoderKLWan

    vae = build_from(checkpoint, "vae", AutoencoderKLWan.from_config)
    vae.decoder = vae.post_quant_conv = None
    return Weights("vae", vae, names.VAE_ENCODER, dtype)


def encode_pixels(vae: Any, pixels: Tensor, runtime: Runtime) -> Tensor:
    with encoding_convolutions(runtime):
        return vae.encode(pixels.to(runtime.device, vae.dtype)).latent_dist.mode().float()


def normalise(latents: Tensor, vae: VAEConfig) -> Tensor:
    mean, std = (latents.new_tensor(x).view(-1, 1, 1, 1) for x in (vae.latents_mean, vae.latents_std))
    return (latents - mean) / std
