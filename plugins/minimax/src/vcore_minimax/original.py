"""MiniMax's own layout (its FL2VA and Ref2VA folders), read as diffusers'.

The names of its fields are those that diffusers' converter, convert_minimax_h3_to_diffusers.py, gives.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.parts import Weights
from vcore.tensorfile import FLOATS, Packing, StoredTensor
from vcore.weights import read_tensor
from vcore_minimax.names import STATISTICS

KEY = "_minimax_h3"
VAE_FOLDER = "video_vae/source"
_DIT_FIELDS = {
    "token_refiner_num_layers": "num_refiner_layers",
    "ffn_hidden_size": "ffn_dim",
    "latents_dim": "in_channels",
    "audio_latents_dim": "audio_in_channels",
    "timestep_input_dim": "freq_dim",
    "time_embed_hidden_size": "time_embed_hidden_dim",
    "rope_inv_freq_len": "rope_freq_dim",
}


class _Shifts(Config):
    video: PositiveFloat
    audio: PositiveFloat


class Release(Config):
    schema_version: Literal[1]
    partition: Literal["fl2va", "ref2va"]
    sigma_shift_scales: _Shifts

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls.parse(checkpoint.index[KEY], f"{KEY} in {checkpoint.folder / checkpoint.index_file}")


class _ViT(Config):
    num_layers: PositiveInt
    heads: PositiveInt
    dim_head: PositiveInt
    rope_theta: PositiveFloat
    rope_dim_ratio: PositiveFloat


class _VAE(Config):
    z_channels: PositiveInt
    ch: PositiveInt
    ch_mult: tuple[PositiveInt, ...]
    num_res_blocks: PositiveInt
    space_down: tuple[PositiveInt, ...]
    time_down: tuple[PositiveInt, ...]
    padding_mode: str
    vit_decoder_kwargs: _ViT


class _AudioArguments(Config):
    encoder_dim: PositiveInt
    encoder_rates: tuple[PositiveInt, ...]
    latent_dim: PositiveInt
    vae_latent_channels: PositiveInt
    decoder_dim: PositiveInt
    decoder_rates: tuple[PositiveInt, ...]
    decoder_type: Literal["bigvgan"]
    sample_rate: PositiveInt


class _AudioMetadata(Config):
    kwargs: _AudioArguments


class _AudioFile(Config):
    metadata: _AudioMetadata


def is_original(checkpoint: Checkpoint) -> bool:
    return KEY in checkpoint.index


def dit_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return {_DIT_FIELDS.get(name, name): value for name, value in checkpoint.config("transformer/config.json").items()}


def _statistics(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: config.get(name) for name in STATISTICS}


def vae_config(checkpoint: Checkpoint) -> dict[str, Any]:
    outer, vae = checkpoint.config("video_vae/config.json"), _VAE.read(checkpoint, f"{VAE_FOLDER}/config.json")
    return {
        **_statistics(outer),
        **{name: outer[f"vae_{name}"] for name in ("clip_length", "token_drop") if f"vae_{name}" in outer},
        "latent_channels": vae.z_channels,
        "block_out_channels": [vae.ch * multiple for multiple in vae.ch_mult],
        "layers_per_block": vae.num_res_blocks,
        "spatial_downsample_factors": vae.space_down,
        "temporal_downsample_factors": vae.time_down,
        "spatial_padding_mode": vae.padding_mode,
        "decoder_num_layers": vae.vit_decoder_kwargs.num_layers,
        "decoder_num_attention_heads": vae.vit_decoder_kwargs.heads,
        "decoder_attention_head_dim": vae.vit_decoder_kwargs.dim_head,
        "decoder_rope_theta": vae.vit_decoder_kwargs.rope_theta,
        "decoder_rope_dim_ratio": vae.vit_decoder_kwargs.rope_dim_ratio,
    }


def audio_config(checkpoint: Checkpoint) -> dict[str, Any]:
    checkpoint.fetch([file := "audio_vae/metadata.json"])
    own = _AudioFile.read(checkpoint, file).metadata.kwargs
    return {
        **_statistics(checkpoint.config("audio_vae/config.json")),
        **own.model_dump(include={"encoder_dim", "encoder_rates", "latent_dim", "decoder_dim", "decoder_rates"}),
        "latent_channels": own.vae_latent_channels,
        "decoder_kernel_sizes": [2 * rate - rate % 2 for rate in own.decoder_rates],
        "sampling_rate": own.sample_rate,
    }


def read_matrix(tensor: StoredTensor, device: torch.device) -> Tensor:
    """[rows, all other dimensions], dequantised if it is packed."""
    shape = math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:])
    if not tensor.packing:
        return read_tensor(tensor).to(device).view(shape)
    tensor.packing.unpack(0, values := torch.empty(shape, dtype=torch.float32, device=device))
    return values


@dataclass(frozen=True)
class _ByHead(Packing):
    tensor: StoredTensor
    heads: int

    def unpack(self, first: int, out: Tensor) -> None:
        by_head = read_matrix(self.tensor, out.device).unflatten(0, (self.heads, 3, -1))
        out.copy_(by_head.transpose(0, 1).flatten(0, 2)[first : first + len(out)])


@dataclass
class InterleavedWeights(Weights):
    """MiniMax stores each head's query, key and value rows together. So does ComfyUI's VAE, but not its DiT."""

    heads: int = field(kw_only=True)

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        stored = dict(super().stored(checkpoint))
        for name, tensor in stored.items():
            if ".attn.qkv_proj." in name and (tensor.packing or tensor.dtype not in FLOATS):
                raise VcoreError(f"{tensor.path} is quantised, and MiniMax's own layout must hold plain weights")
            # A format that nothing reads stays as it is, to be refused by name.
            if (".attn.qkv_proj." in name or ".attn.to_qkv." in name) and (tensor.packing or tensor.dtype in FLOATS):
                stored[name] = replace(tensor, packing=_ByHead(tensor, self.heads))
        return stored
