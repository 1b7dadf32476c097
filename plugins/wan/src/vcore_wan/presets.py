"""What the publishers recommend for each checkpoint.

Sources: the model cards and `wan/configs/` of Wan-Video/Wan2.1 and Wan2.2, and FastVideo's presets (all Apache-2.0).
"""

from dataclasses import dataclass, replace
from typing import Any

from vcore.model import Preset
from vcore_wan.teacache import FITS

NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，"
    "形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
CAMERA_SHAKE = "镜头晃动，"
_NEGATIVE_PREFIXES = {"Wan2.1-I2V": CAMERA_SHAKE, "Wan2.1-FLF2V": "镜头切换，"}
IN_ENGLISH = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall "
    "gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands, "
    "poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three "
    "legs, many people in the background, walking backwards"
)
# What diffusers' converter writes into a scheduler's file, whatever the model was trained at.
CONVERTER_SHIFT = 3
DMD_SETTINGS = {"timesteps": (1000, 757, 522), "guidance_scale": 1, "flow_shift": 8}
CAUSAL_TIMESTEPS = {1: (1000, 750, 500, 250), 2: (1000, 850, 700, 550, 350, 275, 200, 125)}
# The clips that causal models are trained on have this many latent frames.
CAUSAL_WINDOW = 21


@dataclass(frozen=True)
class Published:
    """A preset, and the checkpoints that it is for: their task, their number of experts and their DiT's width."""

    task: str
    experts: int
    width: int
    preset: Preset
    sampler: str = "scheduler"


def _preset(name: str, size: tuple[int, int, int], fps: int, *hub_ids: str, **settings: Any) -> Preset:
    shape = dict(zip(("num_frames", "height", "width"), size, strict=True))
    sparsity = 0.9 if "14b" in name else 0.8
    return Preset(
        name,
        {**shape, "fps": fps, **settings},
        hub_ids,
        {"vsa": {"sparsity": sparsity}},
        {"teacache": FITS.get(name, ())},
    )


def _wan(name: str, size: tuple[int, int, int], fps: int, steps: int, shift: int, *guidance: float) -> Preset:
    scales = dict(zip(("guidance_scale", "guidance_scale_2"), guidance, strict=False))
    negative = _NEGATIVE_PREFIXES.get("-".join(name.split("-")[:2]), "") + NEGATIVE_PROMPT
    settings = {"num_inference_steps": steps, "flow_shift": shift, "negative_prompt": negative, **scales}
    return _preset(name.lower(), size, fps, f"Wan-AI/{name}-Diffusers", f"Wan-AI/{name}", **settings)


def _variant(base: Preset, name: str, *hub_ids: str, **settings: Any) -> Preset:
    """For a checkpoint that its files do not tell from the one that it was trained from."""
    return replace(base, name=name, settings={**base.settings, **settings}, hub_ids=hub_ids, only_by_name=True)


_480P, _720P, _704P = (81, 480, 832), (81, 720, 1280), (121, 704, 1280)
_WAN_1B = _wan("Wan2.1-T2V-1.3B", _480P, 16, 50, 3, 5)
_WAN_14B = _wan("Wan2.1-T2V-14B", _720P, 16, 50, 5, 5)
_VSA_14B = _variant(
    _WAN_14B, "wan2.1-vsa-t2v-14b-720p", "FastVideo/Wan2.1-VSA-T2V-14B-720P-Diffusers", negative_prompt=IN_ENGLISH
)
_QAD_1B = _variant(
    replace(_WAN_1B, cache_options={}),
    "fastwan-qad-1.3b",
    "FastVideo/FastWan-QAD-1.3B",
    "FastVideo/FastWan-QAD-FP8-1.3B",
    num_inference_steps=3,
    guidance_scale=1,
)
_FUN_1B = _preset(
    "wan2.1-fun-1.3b-inp",
    _480P,
    16,
    "weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers",
    num_inference_steps=50,
    flow_shift=3,
    guidance_scale=6,
    negative_prompt=NEGATIVE_PROMPT,
)
_FASTWAN_1B = _preset("fastwan2.1-t2v-1.3b", (61, 448, 832), 16, "FastVideo/FastWan2.1-T2V-1.3B-Diffusers")
_FASTWAN_14B = _preset("fastwan2.1-t2v-14b-480p", (61, 448, 832), 16, "FastVideo/FastWan2.1-T2V-14B-480P-Diffusers")
_FASTWAN_5B = _preset(
    "fastwan2.2-ti2v-5b",
    _704P,
    24,
    "FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers",
    "FastVideo/FastWan2.2-TI2V-5B-Diffusers",
)
_SFWAN_1B = _preset("sfwan2.1-t2v-1.3b", _480P, 16, "wlsaidhi/SFWan2.1-T2V-1.3B-Diffusers", flow_shift=5)
_SFWAN_A14B = _preset(
    "sfwan2.2-a14b",
    (81, 448, 832),
    16,
    "FastVideo/SFWan2.2-I2V-A14B-Preview-Diffusers",
    "FastVideo/CausalWan2.2-I2V-A14B-Preview-Diffusers",
    "rand0nmr/SFWan2.2-T2V-A14B-Diffusers",
    flow_shift=12,
)

PUBLISHED = (
    Published("t2v", 1, 1536, _WAN_1B),
    Published("t2v", 1, 1536, _QAD_1B),
    Published("t2v", 1, 5120, _WAN_14B),
    Published("t2v", 1, 5120, _VSA_14B),
    Published("i2v", 1, 5120, _wan("Wan2.1-I2V-14B-480P", _480P, 16, 40, 3, 5)),
    Published("i2v", 1, 5120, _wan("Wan2.1-I2V-14B-720P", _720P, 16, 40, 5, 5)),
    Published("i2v", 1, 1536, replace(_FUN_1B, only_by_name=True)),
    Published("flf2v", 1, 5120, _wan("Wan2.1-FLF2V-14B-720P", _720P, 16, 50, 16, 5)),
    Published("vace", 1, 1536, _wan("Wan2.1-VACE-1.3B", _480P, 16, 50, 16, 5)),
    Published("vace", 1, 5120, _wan("Wan2.1-VACE-14B", _720P, 16, 50, 16, 5)),
    Published("t2v", 2, 5120, _wan("Wan2.2-T2V-A14B", _720P, 16, 40, 12, 4, 3)),
    Published("i2v", 2, 5120, _wan("Wan2.2-I2V-A14B", _720P, 16, 40, 5, 3.5, 3.5)),
    Published("ti2v", 1, 3072, _wan("Wan2.2-TI2V-5B", _704P, 24, 50, 5, 5)),
    Published("t2v", 1, 1536, _FASTWAN_1B, "dmd"),
    Published("t2v", 1, 1536, _QAD_1B, "dmd"),
    Published("t2v", 1, 5120, _FASTWAN_14B, "dmd"),
    Published("ti2v", 1, 3072, _FASTWAN_5B, "dmd"),
    Published("t2v", 1, 1536, _SFWAN_1B, "causal"),
    Published("t2v", 2, 5120, _SFWAN_A14B, "causal"),
)


def is_published(task: str, experts: int, width: int) -> bool:
    return any((entry.task, entry.experts, entry.width) == (task, experts, width) for entry in PUBLISHED)


def fitting(task: str, experts: int, width: int, sampler: str) -> list[Preset]:
    """The presets for a checkpoint, narrowed by each trait for which any is left."""
    found = [x for x in PUBLISHED if x.task == task and (x.sampler == "causal") == (sampler == "causal")]
    for trait, value in (("experts", experts), ("width", width), ("sampler", sampler)):
        found = [entry for entry in found if getattr(entry, trait) == value] or found
    # Sizes and steps are a fair guess for another network. TeaCache's coefficients are not.
    same = (found[0].experts, found[0].width, found[0].sampler) == (experts, width, sampler)
    return [entry.preset if same else replace(entry.preset, cache_options={}) for entry in found]
