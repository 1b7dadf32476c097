"""Wan2.1 and Wan2.2 for vcore. This module only registers its components; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_layouts() -> list[Component]:
    return [
        Component("wan", "vcore_wan.layouts:find", "A DiT's one file, and Wan-AI's original repositories"),
        Component("matrix-game", "vcore_wan.matrix.skywork:find", "Skywork's repository of Matrix-Game 2.0"),
    ]


@hookimpl
def vcore_models() -> list[Component]:
    return [
        Component("wan", "vcore_wan.model:Wan", "Wan2.1 and Wan2.2: text or an image to video"),
        Component("matrix-game", "vcore_wan.matrix.model:MatrixGame", "Matrix-Game 2.0: a picture and keys to video"),
    ]


@hookimpl
def vcore_samplers() -> list[Component]:
    return [Component("causal", "vcore_wan.causal.sampler:CausalSampler", "A causal Wan's few steps on each block")]


@hookimpl
def vcore_attention_backends() -> list[Component]:
    return [Component("causal", "vcore_wan.causal.attention:Causal", "Blocks of frames that see only earlier ones")]
