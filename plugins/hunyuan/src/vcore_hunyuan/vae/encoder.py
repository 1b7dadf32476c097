"""The encoding half of diffusers' VAE."""

from typing import Any

from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import encoding_convolutions
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore.stage import Run
from vcore_hunyuan import names
from vcore_hunyuan.spec import HunyuanOptions, spec_of


def vae_encoder(checkpoint: Checkpoint, options: HunyuanOptions) -> Part:
    from diffusers import AutoencoderKLHunyuanVideo

    vae = build_from(checkpoint, "vae", AutoencoderKLHunyuanVideo.from_config)
    vae.decoder = vae.post_quant_conv = None
    vae.use_tiling = options.vae_tiling
    return Weights("vae", vae, names.ENCODER, options.encoder_dtype(), other_names=names.OTHER_ENCODERS)


def encode_pixels(vae: Any, pixels: Tensor, runtime: Runtime) -> Tensor:
    """From [3, frames, height, width] in -1..1 to the VAE's own means, float32 [channels, t, h, w]."""
    with encoding_convolutions(runtime):
        return vae.encode(pixels[None].to(vae.device, vae.dtype)).latent_dist.mode()[0].float()


def encode_video(pixels: Tensor, run: Run) -> Tensor:
    """The same as the DiT takes them."""
    return encode_pixels(run.part("vae_encoder"), pixels, run.runtime)[None] * spec_of(run.model).vae.scaling_factor
