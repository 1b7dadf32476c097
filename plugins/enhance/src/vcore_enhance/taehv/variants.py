"""Which model each published TAEHV is for."""

from dataclasses import dataclass
from pathlib import PurePath

from vcore.model import Model
from vcore.request import Request
from vcore_enhance.taehv.layout import Layout


@dataclass(frozen=True)
class Variant:
    """`pipeline` begins the class's name in the `model_index.json` of its models."""

    name: str
    models: str
    pipeline: str
    channels: int
    space_stride: int


VARIANTS = (
    Variant("taew2_1", "Wan2.1 and Wan2.2 A14B", "Wan", 16, 8),
    Variant("taew2_2", "Wan2.2 5B", "Wan", 48, 16),
    Variant("taehv", "HunyuanVideo", "HunyuanVideo", 16, 8),
    Variant("taehv1_5", "HunyuanVideo 1.5", "HunyuanVideo15", 32, 16),
    Variant("taeltx_2", "LTX-2", "LTX", 128, 32),
    Variant("taeltx2_3", "LTX-2.3", "LTX", 128, 32),
    Variant("taecvx", "CogVideoX", "CogVideoX", 16, 8),
    Variant("taeos1_3", "Open-Sora 1.3", "OpenSora", 16, 8),
    Variant("taeh3", "MiniMax-H3", "MiniMax", 24, 16),
)


def _with(channels: int, space_stride: int) -> list[Variant]:
    return [variant for variant in VARIANTS if (variant.channels, variant.space_stride) == (channels, space_stride)]


def _is_named(stem: str, variant: Variant) -> bool:
    # TAEHV is also the name of them all, so it may stand in the name of any.
    return stem == variant.name if variant.name == "taehv" else variant.name in stem


def misfit(name: str, layout: Layout, request: Request, model: Model) -> tuple[str, str] | None:
    """What the model needs and what the file is, unless the file can decode the request's latents."""
    _, channels, frames, height, _ = model.latent_shape(request)
    stride, pipeline = request.height // height, str(model.checkpoint.index.get("_class_name"))
    right = [variant.name for variant in _with(channels, stride) if pipeline.startswith(variant.pipeline)]
    advice, stem = f", such as {' or '.join(right)}" if right else "", PurePath(name).stem.lower()
    if (layout.channels, layout.space_stride) != (channels, stride):
        like = " or ".join(variant.name for variant in _with(layout.channels, layout.space_stride)[:2])
        found = f"{name}, which is for {layout.channels} channels at 1/{layout.space_stride}"
        return f"one for latents of {channels} channels at 1/{stride} size{advice}", found + (
            f" like {like}" if like else ""
        )
    if (made := (frames - 1) * layout.time_stride + 1) != request.num_frames:
        return f"one that makes {request.num_frames} frames of {frames} latent ones", f"{name}, which makes {made}"
    # Decoders for different latents may have the same shapes. Then only the file's name tells them apart.
    if "lighttae" in stem:
        return f"one for normalised latents{advice}", f"{name}, a LightTAE, which takes them at the VAE's own scale"
    for variant in _with(channels, stride):
        if _is_named(stem, variant) and not pipeline.startswith(variant.pipeline):
            return f"one for this {pipeline}{advice}", f"{name}, which by its name is for {variant.models}"
    return None
