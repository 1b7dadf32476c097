"""Wan as a vcore model: which checkpoints it takes, and the parts and stages that each needs."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch

from vcore import hopper
from vcore.attention import AttentionBackend, Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem, VcoreError
from vcore.live import Live
from vcore.model import Model, Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import TEXT, Denoise, EncodeText, EncodeVideo, Noise, scheduler_shift
from vcore.stage import NOISE, Stage, insert
from vcore.trainable import Trainable
from vcore_wan import encoders, names, presets
from vcore_wan.causal.attention import Causal
from vcore_wan.causal.stages import WanLive, causal_stages
from vcore_wan.conditioning import IMAGE, TEXT_PARTS, EncodeImage, encode_prompts, encode_video
from vcore_wan.denoiser import WanDenoiser, draw
from vcore_wan.dit import FLOAT32, WanDiT
from vcore_wan.spec import SAMPLERS, Spec, WanOptions, WanRequest
from vcore_wan.training import WanTrainable
from vcore_wan.vace import conditioning as vace
from vcore_wan.vace.denoiser import VaceDenoiser, draw_with_references
from vcore_wan.vace.dit import VaceDiT
from vcore_wan.vae.decoder import vae_decoder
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
        if self.spec.task == "vace":
            vace.check_spec(self.spec, checkpoint.name)
            self.request_type = vace.VaceRequest  # type: ignore[misc, assignment]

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
        optional = spec.task in ("ti2v", "vace") or (spec.blocks is not None and len(spec.blocks.blocks(2)) == 2)
        return "always" if spec.task == "i2v" else "optionally" if optional else "never"

    @property
    def follows_video(self) -> bool:
        return self.spec.task == "vace"

    @property
    def _kind(self) -> str:
        return "flf2v" if self.spec.dit.pos_embed_seq_len else self.spec.task

    def live(self) -> Live | None:
        return WanLive(self.spec) if self.spec.blocks else None

    def trainable(self, options: Mapping[str, Any] | None = None) -> Trainable:
        if self._kind in ("flf2v", "vace"):
            raise VcoreError(f"{self.checkpoint.name} is a {self._kind.upper()} model, which vcore cannot train")
        return super().trainable(options)

    def presets(self) -> Sequence[Preset]:
        spec, dit = self.spec, self.spec.dit
        found = presets.fitting(self._kind, len(spec.experts), dit.width, spec.sampler)
        if spec.sampler != "causal":
            return found
        window = dit.local_attn_size if dit.local_attn_size > 0 else presets.CAUSAL_WINDOW
        blocks = {"frames_per_block": dit.num_frames_per_block, "window": window, "sink": dit.sink_size}
        blocks |= {"first_block": 1} if len(spec.experts) > 1 else {}
        return [dataclasses.replace(preset, attention_options={"causal": blocks}) for preset in found]

    def checkpoint_settings(self) -> Mapping[str, Any]:
        spec, shift = self.spec, scheduler_shift(self.checkpoint)
        if shift == presets.CONVERTER_SHIFT and presets.is_published(self._kind, len(spec.experts), spec.dit.width):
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
        elif request.switch_step is not None and request.strength and request.sampler == "causal":
            yield Problem("switch_step", "none beside strength, under the causal sampler", str(request.switch_step))
        yield from self._last_image_problems(request)
        if isinstance(request, vace.VaceRequest):
            yield from vace.problems(request, self.spec)

    def _last_image_problems(self, request: WanRequest) -> Iterator[Problem]:
        if request.last_image and self.spec.task not in ("i2v", "vace"):
            yield Problem("last_image", "none, since only Wan's I2V, FLF2V and VACE models take one", "an image")
        elif request.last_image and request.num_frames == 1:
            yield Problem("num_frames", "more than 1, for a last image", "1")
        if self._kind == "flf2v" and request.image and not request.last_image:
            yield Problem("last_image", "a last frame, since this is a first-and-last-frame model", "none")
        if self._kind == "flf2v" and request.then:
            yield Problem("then", "none, since this model needs a last frame for each shot", "further shots")

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        frames, stride = (request.num_frames - 1) // self.spec.vae.time_stride + 1, self.spec.vae.space_stride
        return 1, self.spec.vae.z_dim, frames, request.height // stride, request.width // stride

    def geometry(self, request: Request) -> Geometry:
        (*_, frames, height, width), dit = self.latent_shape(request), self.spec.dit
        grid = len(vace.references(request)) + frames, height // dit.patch_size[1], width // dit.patch_size[2]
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
        if request.video or getattr(request, "last_image", None) or self.follows_video:
            # All the pixels in float32, for VACE also under each side of the mask.
            sizes["vae_encoder"] += (40 if self.follows_video else 16) * request.num_frames * pixels
        if self.follows_video:
            # A DiT's usual needs, and the control's stream twice.
            tokens, itemsize = math.prod(self.geometry(request).grid), runtime.dtype.itemsize
            held = (tokens * (20 + 12 * itemsize) + 4096 * self.spec.dit.num_layers * itemsize) * self.spec.dit.width
            return sizes | dict.fromkeys(self.spec.experts, held)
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
        spec, checkpoint = self.spec, self.checkpoint
        parts = {
            "tokenizer": encoders.tokenizer(),
            "text_encoder": encoders.text_encoder(checkpoint, runtime),
            "decoder": vae_decoder(spec, runtime),
        }
        for name, folder in spec.experts.items():
            dit = (VaceDiT if spec.task == "vace" else WanDiT)(spec.dit)
            parts[name] = Weights(folder, dit, names.DIT, float32=FLOAT32, other_names=names.OTHER_NAMES)
        parts["vae_encoder"] = vae_encoder(spec, runtime)
        if spec.dit.image_dim:
            parts |= {
                "image_processor": encoders.image_processor(),
                "image_encoder": encoders.image_encoder(checkpoint),
            }
        return parts

    def stages(self) -> list[Stage]:
        text, experts, encode = EncodeText(encode_prompts, TEXT_PARTS), tuple(self.spec.experts), encode_video
        image = [] if self.takes_image == "never" else [EncodeImage(self.spec)]
        needs = (NOISE, TEXT, IMAGE) if image else (NOISE, TEXT)
        if self.spec.task == "vace":
            denoise, encode = Denoise(VaceDenoiser, (NOISE, TEXT, vace.CONTROL), experts), vace.encode_with_references
            stages = [text, vace.EncodeControl(), Noise(draw=draw_with_references), denoise, Decode()]
        elif self.spec.blocks:
            stages = causal_stages([text, *image], needs, experts)
        else:
            stages = [text, *image, Noise(draw=draw), Denoise(WanDenoiser, needs, experts), Decode()]
        denoise = next(stage for stage in stages if isinstance(stage, Denoise))
        return insert(stages, EncodeVideo(encode, ["vae_encoder"], denoise), before=denoise.name)
