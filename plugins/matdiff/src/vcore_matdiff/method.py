"""Trains MatVAE, whose latents are the frozen RGB encoder's for the base colour plus a learnt offset."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from vcore.options import Options
from vcore.trainable import THUMBNAILS
from vcore.training import Batch, Loss, Network, PartNetwork, Role, TrainingMethod
from vcore_matdiff.spec import MATVAE
from vcore_matdiff.training import ALBEDO, material_of


class MatVAEOptions(Options):
    """A step takes up to `views` of each asset. `crop` is the locality term's share of each side."""

    kl_weight: NonNegativeFloat = 1e-8
    locality_weight: NonNegativeFloat = 1.0
    crop: float = Field(0.25, gt=0, le=1)
    views: PositiveInt = 1


def divergence(d_mean: Tensor, d_log_std: Tensor, std: Tensor) -> Tensor:
    """KL of the offset Gaussian from the RGB encoder's, whose standard deviation is `std`."""
    return 0.5 * ((d_mean / std).square() + torch.expm1(2 * d_log_std)) - d_log_std


class MatVAETraining(TrainingMethod):
    options_type = MatVAEOptions
    options: MatVAEOptions
    columns = (THUMBNAILS, ALBEDO)

    def roles(self) -> Mapping[str, Role]:
        return {MATVAE: Role(exported=True, part=MATVAE)}

    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        options, chosen = self.options, batch.uniform(batch.shape[1]).argsort()[:, : self.options.views]
        frames, albedo = (
            torch.cat([row[name][views] for row, views in zip(batch.columns, chosen, strict=True)]).to(batch.device)
            for name in self.columns
        )
        material, (mean, log_variance) = material_of(frames), albedo.chunk(2, 1)
        std = (0.5 * log_variance.clamp(-30, 20)).exp()  # As diffusers limits it.
        noise = batch.noise()[:, :, : options.views].transpose(1, 2).flatten(0, 1)
        side = max(round(options.crop * mean.shape[-1]), min(2, mean.shape[-1]))
        top, left = torch.randint(mean.shape[-1] - side + 1, (2,), generator=batch.shared).tolist()

        def crop(images: Tensor, scale: int) -> Tensor:
            return images.narrow(2, top * scale, side * scale).narrow(3, left * scale, side * scale)

        def terms(vae: Any) -> dict[str, Tensor]:
            d_mean, d_log_std = vae.offsets(material).chunk(2, 1)
            latents = mean + d_mean + std * d_log_std.exp() * noise
            found = {"reconstruction": F.mse_loss(vae.decode(latents), material)}
            if options.locality_weight:
                found["locality"] = F.mse_loss(vae.decode(crop(latents, 1)), crop(material, vae.stride))
            return {**found, "kl": divergence(d_mean, d_log_std, std).mean(), "offset": d_mean.abs().mean()}

        found = cast(PartNetwork, networks[MATVAE]).apply(terms)
        loss = (
            found["reconstruction"]
            + options.locality_weight * found.get("locality", 0)
            + options.kl_weight * found["kl"]
        )
        yield Loss(MATVAE, loss, found)
