"""Finds the VAE's files, and makes parts of its two halves."""

from collections.abc import Mapping, Sequence

import torch

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, listing
from vcore.parts import Part, Weights
from vcore.tensorfile import StoredTensor, read_header
from vcore_stepvideo import names
from vcore_stepvideo.spec import VAEConfig
from vcore_stepvideo.vae.decoder import StepVideoDecoder
from vcore_stepvideo.vae.encoder import StepVideoEncoder
from vcore_stepvideo.vae.layers import to_channels_last

_PUBLISHED = "vae/vae_v2.safetensors"
# Four letters or more leave out vae.safetensors, which is version 1 and has other latents.
_ANY_NAME = "vae/????*.safetensors"
_FLOAT32 = ("*norm*",)


class _VAEWeights(Weights):
    """FastVideo's layout lists the VAE in model_index.json, and gives its one file any name."""

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return [_ANY_NAME if "vae" in checkpoint.index else _PUBLISHED]

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        found = sorted(checkpoint.folder.glob(_PUBLISHED if checkpoint.has(_PUBLISHED) else self.files(checkpoint)[0]))
        if len(found) > 1:
            choice = listing(path.name for path in found)
            raise VcoreError(f"{checkpoint.folder / self.folder} must hold one VAE, not {choice}")
        if not found:
            old = "; vae.safetensors is version 1, which does not fit" if checkpoint.has("vae/vae.safetensors") else ""
            raise VcoreError(f"{checkpoint.folder / _PUBLISHED} is missing{old}")
        return read_header(found[0])


def decoder(config: VAEConfig, dtype: torch.dtype) -> Part:
    return _VAEWeights("vae", StepVideoDecoder(config), names.DECODER, dtype, _FLOAT32, to_channels_last)


def encoder(config: VAEConfig, dtype: torch.dtype) -> Part:
    return _VAEWeights("vae", StepVideoEncoder(config), names.ENCODER, dtype, _FLOAT32, to_channels_last)
