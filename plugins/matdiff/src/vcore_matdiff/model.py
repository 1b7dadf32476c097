"""MatDiff as a vcore model: which checkpoints it takes, and its parts and stages. A view is a frame."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from vcore.attention import AttentionBackend, Geometry
from vcore.checkpoint import Checkpoint
from vcore.errors import Problem, VcoreError
from vcore.flow import VAEOptions
from vcore.model import Model, Preset, SizeRule
from vcore.namemap import NameMap
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import TEXT, Denoise, EncodeText, Noise, scheduler_shift
from vcore.stage import NOISE, Stage
from vcore_matdiff import encoders
from vcore_matdiff.asset import Asset
from vcore_matdiff.conditioning import size_problems
from vcore_matdiff.spec import MATVAE, PIPELINE, MatDiffRequest, Spec
from vcore_matdiff.stages import GEOMETRY, Bake, DecodeViews, MatDiffDenoiser, Render, draw, encode_prompts
from vcore_matdiff.training import MatDiffTrainable

# The steps and the guidance are those at which MatLat's training script validates.
_SETTINGS = {"num_frames": 6, "fps": 2, "num_inference_steps": 20, "guidance_scale": 4}


class MatDiff(Model):
    options_type = VAEOptions
    options: VAEOptions
    request_type = MatDiffRequest
    trainable_type = MatDiffTrainable
    product_type = Asset

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") == PIPELINE

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.spec = Spec.read(checkpoint)

    @property
    def size_rule(self) -> SizeRule:
        return SizeRule(self.spec.token_side, 1)

    def presets(self) -> Sequence[Preset]:
        side = min(512, self.spec.max_side)
        return [Preset("matdiff", {**_SETTINGS, "height": side, "width": side})]

    def checkpoint_settings(self) -> Mapping[str, Any]:
        return {"flow_shift": scheduler_shift(self.checkpoint)}

    def default_sampler(self) -> str:
        return "scheduler"

    def use_attention(self, backend: AttentionBackend) -> None:
        if backend.layer_weights(self.spec.dit.num_attention_heads, self.spec.dit.attention_head_dim):
            raise VcoreError("MatDiff's views are single images, so it takes no attention with weights of its own")

    def check(self, request: Request) -> Iterator[Problem]:
        if not cast(MatDiffRequest, request).mesh:
            yield Problem("mesh", "a .glb or .gltf file to make the material for", "none")
        yield from size_problems(self.spec, request.num_frames, request.height, request.width)

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        vae, branches = self.spec.vae, self.spec.dit.matdiff.branches
        sides = request.height // vae.stride, request.width // vae.stride
        return 1, branches * vae.latent_channels, request.num_frames, *sides

    def geometry(self, request: Request) -> Geometry:
        """That of one view. The others are further samples of the attention's batch."""
        dit, side = self.spec.dit, self.spec.token_side
        grid = 1, request.height // side, request.width // side
        return Geometry(grid, dit.num_layers, dit.num_attention_heads, dit.attention_head_dim, 0, self.spec.text_tokens)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        spec, own, pixels = self.spec, self.spec.dit.matdiff, request.height * request.width
        tokens = own.branches * request.num_frames * (pixels // spec.token_side**2 + spec.text_tokens)
        # A feed-forward layer at its widest, or the gathered keys and values with one product.
        dit = tokens * (16 * spec.dit.width * runtime.dtype.itemsize + 12 * own.max_matches * own.rank)
        image = 32 * pixels * spec.vae.block_out_channels[0]
        return {"dit": dit, "decoder": own.branches * image, "vae_encoder": image}

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        from vcore_matdiff import dit, vae  # They import diffusers, which is slow.

        config, options = self.spec.vae, self.options
        folder, channels = ("vae", 3) if self.spec.dit.matdiff.dual_branch else (MATVAE, vae.MATERIAL_CHANNELS)
        decoder, encoder = vae.Decoder(config, channels), vae.Encoder(config, 3)
        return {
            **encoders.parts(self.checkpoint, self.spec, runtime),
            "vae_encoder": Weights("vae", encoder, NameMap(unused=["decoder.*"]), options.encoder_dtype()),
            "dit": Weights("transformer", dit.MatDiffDiT(self.spec.dit), float32=dit.FLOAT32),
            "decoder": Weights(folder, decoder, NameMap(unused=["encoder.*"]), options.decoder_dtype(runtime)),
        }

    def stages(self) -> list[Stage]:
        text = EncodeText(encode_prompts, encoders.text_parts(self.spec))
        return [
            text,
            Render(),
            Noise(draw=draw),
            Denoise(MatDiffDenoiser, (NOISE, TEXT, GEOMETRY)),
            DecodeViews(),
            Bake(),
        ]
