"""Wan as a vcore model: which checkpoints it takes, and the parts and stages that each needs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch

from vcore.attention import AttentionBackend, Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem, VcoreError
from vcore.few_steps import counting_steps
from vcore.model import Model, Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime, choose_dtype
from vcore.sampling import Noise, scheduler_part, scheduler_shift
from vcore.stage import Stage
from vcore_wan import encoders, names, presets
from vcore_wan.causal_attention import Causal, CausalOptions
from vcore_wan.causal_noise import CausalNoise, StartNoise
from vcore_wan.causal_sampler import Blockwise
from vcore_wan.conditioning import EncodeImage, EncodeText
from vcore_wan.config import DiTConfig, IndexConfig, VAEConfig
from vcore_wan.decoder import WanDecoder
from vcore_wan.dit import FLOAT32, WanDiT
from vcore_wan.request import WanRequest
from vcore_wan.samplers import DMD, EXPERTS, DMDNoise, Scheduled
from vcore_wan.training import WanTrainable

_SAMPLERS = {
    "WanPipeline": "scheduler",
    "WanImageToVideoPipeline": "scheduler",
    "WanDMDPipeline": "dmd",
    "WanCausalDMDPipeline": "causal",
}
_EXPERT_FOLDERS = ("transformer", "transformer_2")


class WanOptions(Options):
    """By default the checkpoint decides the sampler, and the VAE decodes in the pipeline's precision."""

    sampler: Literal["scheduler", "dmd", "causal"] | None = None
    vae_dtype: Literal["float32", "bfloat16", "float16"] | None = None


class Wan(Model):
    options_type = WanOptions
    options: WanOptions
    request_type = WanRequest
    trainable_type = WanTrainable
    teacache_signals = ("time_projection", "time_embedding")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return str(checkpoint.index.get("_class_name")) in _SAMPLERS

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        index = IndexConfig.read(checkpoint, "model_index.json")
        self.vae = VAEConfig.read(checkpoint, "vae/config.json")
        two_experts = index.boundary_ratio is not None or any(index.transformer_2 or ())
        folders = _EXPERT_FOLDERS[: 2 if two_experts else 1]
        self.experts = {folder: DiTConfig.read(checkpoint, f"{folder}/config.json") for folder in folders}
        self.dit = self.experts["transformer"]
        self.sampler = self.options.sampler or _SAMPLERS[index.pipeline]

        latent = self.vae.z_dim
        tasks = {latent: "ti2v" if index.expand_timesteps else "t2v", 2 * latent + self.vae.time_stride: "i2v"}
        if self.dit.in_channels not in tasks or self.dit.out_channels != latent:
            raise VcoreError(
                f"{checkpoint.name}: a transformer with {self.dit.in_channels} channels in and {self.dit.out_channels} "
                f"out is neither text-to-video nor image-to-video for a VAE with {latent}"
            )
        if self.dit.pos_embed_seq_len:
            raise VcoreError(f"{checkpoint.name} is a first-and-last-frame model, which vcore does not run")
        if any(config != self.dit for config in self.experts.values()):
            raise VcoreError(f"{checkpoint.name}: transformer and transformer_2 must have the same configuration")
        self.task = tasks[self.dit.in_channels]
        ratio = presets.BOUNDARIES.get(self.task, 0) if index.boundary_ratio is None else index.boundary_ratio
        self.boundary = 1000 * ratio if two_experts else None
        if self.sampler == "causal" and self.task != "t2v":
            raise VcoreError(f"the causal sampler needs a text-to-video transformer, which {checkpoint.name} has not")
        self.causal: CausalOptions | None = None
        """The backend's options if it is causal, whatever the sampler."""

    def use_attention(self, backend: AttentionBackend) -> None:
        self.causal = backend.options if isinstance(backend, Causal) else None
        if self.sampler == "causal" and not self.causal:
            raise VcoreError(
                f"{self.checkpoint.name} has the causal sampler, which works only with the attention causal. "
                "The model's option `sampler` chooses another"
            )

    @property
    def _blocks(self) -> CausalOptions | None:
        return self.causal if self.sampler == "causal" else None

    def vae_dtype(self, runtime: Runtime) -> torch.dtype:
        return choose_dtype(self.options.vae_dtype or runtime.dtype)

    def encoder_dtype(self) -> torch.dtype:
        """In 16 bits the VAE's encoder moves the latents by over 1%, which a causal rollout then compounds."""
        return choose_dtype(self.options.vae_dtype or torch.float32)

    @property
    def size_rule(self) -> SizeRule:
        return SizeRule(self.vae.space_stride * max(self.dit.patch_size), self.vae.time_stride)

    @property
    def takes_image(self) -> Literal["never", "optionally", "always"]:
        # An image can stand for a causal model's first block, if that is one frame.
        optional = self.task == "ti2v" or (self._blocks is not None and len(self._blocks.blocks(2)) == 2)
        return "always" if self.task == "i2v" else "optionally" if optional else "never"

    def presets(self) -> Sequence[Preset]:
        found, dit = presets.fitting(self.task, len(self.experts), self.dit.width, self.sampler), self.dit
        if self.sampler != "causal":
            return found
        window = dit.local_attn_size if dit.local_attn_size > 0 else presets.CAUSAL_WINDOW
        blocks = {"frames_per_block": dit.num_frames_per_block, "window": window, "sink": dit.sink_size}
        blocks |= {} if self.boundary is None else {"first_block": 1}
        return [dataclasses.replace(preset, attention_options={"causal": blocks}) for preset in found]

    def checkpoint_settings(self) -> Mapping[str, Any]:
        shift = scheduler_shift(self.checkpoint)
        published = presets.is_published(self.task, len(self.experts), self.dit.width)
        return {} if shift is None or (published and shift == presets.CONVERTER_SHIFT) else {"flow_shift": shift}

    def default_sampler(self) -> str:
        return self.sampler

    def sampler_settings(self, sampler: str) -> Mapping[str, Any]:
        if sampler == "causal":
            return {"timesteps": presets.CAUSAL_TIMESTEPS[len(self.experts)], "guidance_scale": 1}
        # These models were distilled at one shift, whatever the scheduler file that they inherited says.
        return presets.DMD_SETTINGS if sampler == "dmd" else {}

    def checkpoint_attention(self) -> str | None:
        if self.sampler == "causal":
            return "causal"
        return self.checkpoint.trained_attention("transformer")

    def merge_settings(self, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        # As in diffusers, a lone guidance scale is for both experts.
        layers = [{"guidance_scale_2": None, **layer} if "guidance_scale" in layer else layer for layer in layers]
        return super().merge_settings(list(counting_steps(layers, self.sampler == "dmd")))

    def check(self, request: Request) -> Iterator[Problem]:
        request = cast(WanRequest, request)
        if request.guidance_scale_2 is not None and self.boundary is None:
            yield Problem("guidance_scale_2", "none, since this model has one expert", f"{request.guidance_scale_2:g}")
        yield from request.check_timesteps(self.sampler != "scheduler")

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        frames, stride = (request.num_frames - 1) // self.vae.time_stride + 1, self.vae.space_stride
        return 1, self.vae.z_dim, frames, request.height // stride, request.width // stride

    def geometry(self, request: Request) -> Geometry:
        (*_, frames, height, width), dit = self.latent_shape(request), self.dit
        grid = frames, height // dit.patch_size[1], width // dit.patch_size[2]
        return Geometry(grid, dit.num_layers, dit.num_attention_heads, dit.attention_head_dim)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        # Both halves of the VAE work through a few frames at a time, and are widest in bytes at full resolution.
        pixels, itemsize = request.height * request.width, self.vae_dtype(runtime).itemsize
        plane, encoding = pixels // (self.vae.patch_size or 1) ** 2, self.encoder_dtype().itemsize
        width = self.vae.decoder_base_dim or self.vae.base_dim
        sizes = {
            "decoder": (75 if self.vae.is_residual else 52) * plane * width * itemsize,
            "vae_encoder": (70 * plane * self.vae.base_dim + 3 * pixels * request.num_frames) * encoding,
        }
        if self._blocks is None:
            return sizes
        # Beside the decoder's lie the KV caches of all experts and branches, and a block's activations, twice: a
        # recorded pass has its own.
        (frames, height, width), caches = self.geometry(request).grid, len(self.experts) * (1 + request.guided)
        kept = (
            2 * caches * self.dit.num_layers * self._blocks.cached_frames(frames) + 34 * self._blocks.frames_per_block
        )
        together = sizes["decoder"] + kept * height * width * self.dit.width * runtime.dtype.itemsize
        return {
            "vae_encoder": 70 * plane * self.vae.base_dim * encoding,
            "decoder": sizes["decoder"],
            **dict.fromkeys(EXPERTS, together),
        }

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        vae_dtype = self.vae_dtype(runtime)
        decoder_names = names.decoder(self.vae.is_residual)
        parts = {
            "tokenizer": encoders.tokenizer(),
            "scheduler": scheduler_part(self.checkpoint),
            "text_encoder": encoders.text_encoder(self.checkpoint, runtime),
            "decoder": Weights(
                "vae", WanDecoder(self.vae), decoder_names, vae_dtype, ["*"], lambda module: module.prepare(vae_dtype)
            ),
        }
        for name, (folder, config) in zip(EXPERTS, self.experts.items(), strict=False):
            parts[name] = Weights(folder, WanDiT(config), names.DIT, float32=FLOAT32, other_names=names.OTHER_NAMES)
        if self.sampler == "causal":  # Its file names a scheduler of FastVideo's own, and only its shift is used.
            del parts["scheduler"]
        if self.takes_image != "never":
            parts["vae_encoder"] = encoders.vae_encoder(self.checkpoint, self.encoder_dtype())
        if self.dit.image_dim:
            parts |= {
                "image_processor": encoders.image_processor(),
                "image_encoder": encoders.image_encoder(self.checkpoint),
            }
        return parts

    def stages(self) -> list[Stage]:
        image = (
            [] if self.takes_image == "never" else [EncodeImage(self.vae, self.task == "i2v", bool(self.dit.image_dim))]
        )
        if self.sampler == "causal":
            return [StartNoise(), EncodeText(), *image, CausalNoise(), Blockwise(self.boundary, bool(image)), Decode()]
        noise, sampler = (DMDNoise, DMD) if self.sampler == "dmd" else (Noise, Scheduled)
        return [EncodeText(), *image, noise(), sampler(self.boundary, bool(image)), Decode()]
