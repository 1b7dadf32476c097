"""SD3's RGB VAE, and MatVAE, which has the same layers for five channels. Both are built of diffusers' halves."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers.models.autoencoders import vae
from torch import Tensor, nn

from vcore.decoding import exact_convolutions
from vcore.parts import DiT
from vcore_matdiff.spec import VAEConfig

MATERIAL_CHANNELS = 5


def _half(kind: Any, inputs: int, outputs: int, block: str, config: VAEConfig) -> Any:
    shared = config.model_dump(
        include={"block_out_channels", "layers_per_block", "norm_num_groups", "mid_block_add_attention"}
    )
    return kind(inputs, outputs, (block,) * len(config.block_out_channels), **shared)


def _run(half: Any, x: Tensor) -> Tensor:
    return half(x.to(half.conv_in.weight.dtype)).float()


class Encoder(nn.Module):
    def __init__(self, config: VAEConfig, channels: int) -> None:
        super().__init__()
        self.encoder = _half(vae.Encoder, channels, config.latent_channels, "DownEncoderBlock2D", config)

    def forward(self, images: Tensor) -> Tensor:
        """From [n, channels, height, width] in -1..1 to means and then logarithms of variances, or MatVAE's offsets."""
        return torch.cat([_run(self.encoder, image) for image in images.split(1 if images.shape[-1] > 128 else 64)])


class Decoder(nn.Module):
    """Implements `vcore.decoding.Decoder`. A view's frame is its base colour beside its roughness and metallic."""

    def __init__(self, config: VAEConfig, channels: int) -> None:
        super().__init__()
        self._config = config
        self.decoder = _half(vae.Decoder, config.latent_channels, channels, "UpDecoderBlock2D", config)

    def decode(self, latents: Tensor, cache: dict[Any, Any]) -> Iterator[Tensor]:
        config = self._config
        for view in (latents[0] / config.scaling_factor + config.shift_factor).unbind(1):
            with exact_convolutions():
                # With two branches, these are the six channels of two images.
                channels = _run(self.decoder, view.unflatten(0, (-1, config.latent_channels))).flatten(0, 1)
            packed = torch.cat([-torch.ones_like(channels[:1]), channels[-2:]])
            yield torch.cat([channels[:3], packed], 2).movedim(0, -1)[None]


class MatVAE(DiT):
    """Both halves, for the trainer, which shards and recomputes the blocks."""

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        self.stride = config.stride
        self.encoder, self.decoder = (
            Encoder(config, MATERIAL_CHANNELS).encoder,
            Decoder(config, MATERIAL_CHANNELS).decoder,
        )

    def repeated_blocks(self) -> Sequence[nn.Module]:
        encoder, decoder = self.encoder, self.decoder
        return [*encoder.down_blocks, encoder.mid_block, decoder.mid_block, *decoder.up_blocks]

    def offsets(self, material: Tensor) -> Tensor:
        """What to add to the RGB encoder's means, and then to the logarithms of its standard deviations."""
        return _run(self.encoder, material)

    def decode(self, latents: Tensor) -> Tensor:
        return _run(self.decoder, latents)
