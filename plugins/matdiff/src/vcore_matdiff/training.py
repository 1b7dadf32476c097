"""MatDiff's data and its forward pass, for trainers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from vcore.decoding import encoding_convolutions
from vcore.errors import Problem, VcoreError
from vcore.flow import VAEOptions
from vcore.namemap import NameMap
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore.trainable import LATENT, THUMBNAILS, AttentionFor, Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_matdiff.conditioning import encode_geometry, normalise
from vcore_matdiff.correspondence import key_lists
from vcore_matdiff.encoders import encode_text, text_parts
from vcore_matdiff.geometry.gltf import SUFFIXES, Document
from vcore_matdiff.geometry.materials import has_material, render_material, to_frames
from vcore_matdiff.geometry.mesh import read_mesh
from vcore_matdiff.geometry.views import Views
from vcore_matdiff.spec import MATVAE, spec_of

if TYPE_CHECKING:
    from vcore.model import Model

TEXT, POOLED, CONDITIONS, MATCHES = "text_embedding", "pooled_embedding", "condition_latent", "token_matches"
ALBEDO = "albedo_moments"
"""The RGB encoder's means and logarithms of variances for the base colour, [views, 2 * channels, h, w]."""


def material_of(frames: Tensor) -> Tensor:
    """From `THUMBNAILS`, which here hold the views at full size, to [views, 5, size, size] in -1..1."""
    colour, packed = (frames.movedim(-1, 1) / 127.5 - 1).chunk(2, -1)
    return torch.cat([colour, packed[:, 1:]], 1)


class MatDiffTrainable(Trainable):
    asset_suffixes = SUFFIXES
    image_columns = (CONDITIONS,)
    trained_beside_lora = ("pos_embed.proj.*", "condition_embed.*", "branch_embed.*", "*.correspondence.*")

    def __init__(self, model: "Model", options: Options | None = None) -> None:
        super().__init__(model, options)
        self._spec = spec = spec_of(model)
        self.text_parts = text_parts(spec)
        self.video_parts = ("vae_encoder",) if spec.dit.matdiff.dual_branch else ("vae_encoder", "material_encoder")

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        from vcore_matdiff import vae  # It imports diffusers, which is slow.

        parts, config = dict(self.model.parts(runtime)), self._spec.vae
        if not self._spec.dit.matdiff.dual_branch:
            encoder, dtype = (
                vae.Encoder(config, vae.MATERIAL_CHANNELS),
                cast(VAEOptions, self.model.options).encoder_dtype(),
            )
            parts["material_encoder"] = Weights(MATVAE, encoder, NameMap(unused=["decoder.*"]), dtype)
            parts[MATVAE] = Weights(MATVAE, vae.MatVAE(config))
        return parts

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        words, pooled = encode_text(text, self._spec, encoders.parts.__getitem__, encoders.runtime.device)
        return {TEXT: words, POOLED: pooled}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        raise VcoreError("MatDiff trains on glTF assets, not on clips")

    def linked_files(self, file: Path) -> Sequence[Path]:
        return Document(file).links()

    def encode_asset(self, file: Path, size: tuple[int, int, int], encoders: Encoders) -> Row:
        views, runtime, rgb = Views(read_mesh(file), *size[:2]), encoders.runtime, encoders.parts["vae_encoder"]
        if not has_material(views):
            raise VcoreError(f"{file} has no material to learn from")
        if not views.covered.any():
            raise VcoreError(f"{file} covers no pixel of any view")
        frames = torch.from_numpy(to_frames(render_material(views)))
        material = material_of(frames.to(runtime.device))
        with encoding_convolutions(runtime):
            means = (albedo := rgb(material[:, :3])).chunk(2, 1)[0]
            if self._spec.dit.matdiff.dual_branch:
                packed = torch.cat([-torch.ones_like(material[:, :1]), material[:, 3:]], 1)
                means = torch.cat([means, rgb(packed).chunk(2, 1)[0]], 1)
            else:
                means = means + encoders.parts["material_encoder"](material).chunk(2, 1)[0]
        conditions, matches = encode_geometry(views, self._spec, rgb, runtime)
        return {
            LATENT: means.transpose(0, 1),
            CONDITIONS: conditions,
            MATCHES: matches,
            ALBEDO: albedo,
            THUMBNAILS: frames,
        }

    def normalise(self, latents: Tensor) -> Tensor:
        return normalise(latents, self._spec)

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        if LATENT not in shapes:
            yield Problem(LATENT, "the views of an asset, since MatDiff cannot train on prompts alone", "none")
            return
        dit, (_, views, height, width) = self._spec.dit, shapes[LATENT]
        wanted = {
            TEXT: (self._spec.text_tokens, dit.joint_attention_dim),
            POOLED: (dit.pooled_projection_dim,),
            CONDITIONS: (2 * dit.in_channels, views, height, width),
            MATCHES: (views, height // dit.patch_size, width // dit.patch_size, views),
        }
        yield from expect_shapes(shapes, wanted)

    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: AttentionFor
    ) -> Tensor:
        *given, matches = (torch.stack([row[name] for row in rows]) for name in (TEXT, POOLED, CONDITIONS, MATCHES))
        keys = key_lists(matches, self._spec.dit.matdiff)
        return dit(latents, timesteps, *given, keys, attention(self._spec.text_tokens))
