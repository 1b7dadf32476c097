"""Wan as a vcore model: which checkpoints it takes, and the parts and stages that each needs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch

from vcore import hopper
from vcore.attention import AttentionBackend, Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem, VcoreError
from vcore.model import Model, Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import TEXT, Denoise, EncodeText, Noise, scheduler_shift
from vcore.stage import NOISE, Stage
from vcore_wan import encoders, names, presets
from vcore_wan.causal.attention import Causal
from vcore_wan.causal.denoiser import CausalDenoiser
from vcore_wan.causal.noise import CausalNoise, StartNoise
from vcore_wan.conditioning import IMAGE, TEXT_PARTS, EncodeImage, encode_prompts
from vcore_wan.denoiser import WanDenoiser, draw
from vcore_wan.dit import FLOAT32, WanDiT
from vcore_wan.spec import SAMPLERS, Spec, WanOptions, WanRequest
from vcore_wan.training import WanTrainable
from vcore_wan.vae.decoder import WanDecoder
from vcore_wan.vae.encoder import vae_encoder

# Each of these, if a layer of settings has it alone, clears the other from the layers below.
_CLEARS = {"guidance_scale": "guidance_scale_2", "boundary_ratio": "switch_step", "switch_step": "boundary_ratio"}


class Wan(Model):
    options_type = WanOptions
    options: WanOptions
    request_type = WanRequest
    trainable_type = WanTrainable
    cache_signals = ("time_projection", "time_embedding")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return str(checkpoint.index.get("_class_name")) in SAMPLERS

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        has_kernel = runtime.dtype != torch.float32 and hopper.available(runtime.device)
        return {"decoder_precision": "int8"} if has_kernel else None

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.spec = Spec.read(checkpoint, self.options)
        # A video records the options, and this one decides its stages and presets whichever sampler it was made with.
        self.options = self.options.model_copy(update={"sampler": self.spec.sampler})

    def required_attention(self) -> str | None:
        return "causal" if self.spec.sampler == "causal" else None

    def checkpoint_attention(self) -> str | None:
        return self.required_attention() or self.checkpoint.trained_attention("transformer")

    def use_attention(self, backend: AttentionBackend) -> None:
        self.spec = dataclasses.replace(self.spec, causal=backend.options if isinstance(backend, Causal) else None)
        if self.spec.sampler == "causal" and not self.spec.causal:
            raise VcoreError(
                f"{self.checkpoint.name} has the causal sampler, which works only with the attention causal. "
                "The model's option `sampler` chooses another"
            )

    @property
    def size_rule(self) -> SizeRule:
        return SizeRule(self.spec.vae.space_stride * max(self.spec.dit.patch_size), self.spec.vae.time_stride)

    @property
    def takes_image(self) -> Literal["never", "optionally", "always"]:
        # An image can stand for a causal model's first block, if that is one frame.
        spec = self.spec
        optional = spec.task == "ti2v" or (spec.blocks is not None and len(spec.blocks.blocks(2)) == 2)
        return "always" if spec.task == "i2v" else "optionally" if optional else "never"

    def presets(self) -> Sequence[Preset]:
        spec, dit = self.spec, self.spec.dit
        found = presets.fitting(spec.task, len(spec.experts), dit.width, spec.sampler)
        if spec.sampler != "causal":
            return found
        window = dit.local_attn_size if dit.local_attn_size > 0 else presets.CAUSAL_WINDOW
        blocks = {"frames_per_block": dit.num_frames_per_block, "window": window, "sink": dit.sink_size}
        blocks |= {"first_block": 1} if len(spec.experts) > 1 else {}
        return [dataclasses.replace(preset, attention_options={"causal": blocks}) for preset in found]

    def checkpoint_settings(self) -> Mapping[str, Any]:
        spec, shift = self.spec, scheduler_shift(self.checkpoint)
        if shift == presets.CONVERTER_SHIFT and presets.is_published(spec.task, len(spec.experts), spec.dit.width):
            shift = None
        settings = {"flow_shift": shift, "boundary_ratio": spec.boundary_ratio}
        return {name: value for name, value in settings.items() if value is not None}

    def default_sampler(self) -> str:
        return self.spec.sampler

    def sampler_settings(self, sampler: str) -> Mapping[str, Any]:
        if sampler == "causal":
            return {"timesteps": presets.CAUSAL_TIMESTEPS[len(self.spec.experts)], "guidance_scale": 1}
        # These models were distilled at one shift, whatever the scheduler file that they inherited says.
        return presets.DMD_SETTINGS if sampler == "dmd" else {}

    def merge_settings(self, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return super().merge_settings([{**{_CLEARS[n]: None for n in _CLEARS if n in x}, **x} for x in layers])

    def check(self, request: Request) -> Iterator[Problem]:
        request = cast(WanRequest, request)
        for name in ("guidance_scale_2", "boundary_ratio", "switch_step") if len(self.spec.experts) == 1 else ():
            if (value := getattr(request, name)) is not None:
                yield Problem(name, "none, since this model has one expert", f"{value:g}")
        if request.switch_step is not None and request.boundary_ratio is not None:
            yield Problem("switch_step", "none beside boundary_ratio", str(request.switch_step))
        elif (request.switch_step or 0) > request.num_inference_steps:
            yield Problem("switch_step", f"at most the {request.num_inference_steps} steps", str(request.switch_step))

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        frames, stride = (request.num_frames - 1) // self.spec.vae.time_stride + 1, self.spec.vae.space_stride
        return 1, self.spec.vae.z_dim, frames, request.height // stride, request.width // stride

    def geometry(self, request: Request) -> Geometry:
        (*_, frames, height, width), dit = self.latent_shape(request), self.spec.dit
        grid = frames, height // dit.patch_size[1], width // dit.patch_size[2]
        return Geometry(grid, dit.num_layers, dit.num_attention_heads, dit.attention_head_dim)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        # Both halves of the VAE work through a few frames at a time, and are widest in bytes at full resolution.
        pixels, itemsize = request.height * request.width, self.options.decoder_dtype(runtime).itemsize
        plane, encoding = pixels // (self.spec.vae.patch_size or 1) ** 2, self.options.encoder_dtype().itemsize
        width = self.spec.vae.decoder_base_dim or self.spec.vae.base_dim
        sizes = {
            "decoder": (75 if self.spec.vae.is_residual else 52) * plane * width * itemsize,
            "vae_encoder": 70 * plane * self.spec.vae.base_dim * encoding,
        }
        if self.spec.blocks is None:
            return sizes
        # Beside the decoder's lie the KV caches of all experts and branches, and a block's activations, twice: a
        # recorded pass has its own.
        branches = 1 + request.guided + (request.guidance == "skip-layer")
        (frames, height, width), caches = self.geometry(request).grid, len(self.spec.experts) * branches
        kept = (
            2 * caches * self.spec.dit.num_layers * self.spec.blocks.cached_frames(frames)
            + 34 * self.spec.blocks.frames_per_block
        )
        together = sizes["decoder"] + kept * height * width * self.spec.dit.width * runtime.dtype.itemsize
        return sizes | dict.fromkeys(self.spec.experts, together)

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        spec, dtype, checkpoint = self.spec, self.options.decoder_dtype(runtime), self.checkpoint
        decoder = WanDecoder(spec.vae, is_int8=self.options.decoder_precision == "int8")
        decoder_names = names.decoder(spec.vae.is_residual)
        parts = {
            "tokenizer": encoders.tokenizer(),
            "text_encoder": encoders.text_encoder(checkpoint, runtime),
            "decoder": Weights("vae", decoder, decoder_names, dtype, ["*"], lambda module: module.prepare(dtype)),
        }
        for name, folder in spec.experts.items():
            parts[name] = Weights(folder, WanDiT(spec.dit), names.DIT, float32=FLOAT32, other_names=names.OTHER_NAMES)
        if self.takes_image != "never":
            parts["vae_encoder"] = vae_encoder(spec, runtime)
        if spec.dit.image_dim:
            parts |= {
                "image_processor": encoders.image_processor(),
                "image_encoder": encoders.image_encoder(checkpoint),
            }
        return parts

    def stages(self) -> list[Stage]:
        image = [] if self.takes_image == "never" else [EncodeImage(self.spec)]
        encoding, experts = [EncodeText(encode_prompts, TEXT_PARTS), *image], tuple(self.spec.experts)
        needs = (NOISE, TEXT, IMAGE) if image else (NOISE, TEXT)
        if self.spec.blocks:
            denoise = Denoise(CausalDenoiser, needs, experts, overlaps=True)
            return [StartNoise(), *encoding, CausalNoise(), denoise, Decode()]
        return [*encoding, Noise(draw=draw), Denoise(WanDenoiser, needs, experts), Decode()]
