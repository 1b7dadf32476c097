"""Low-bit weights for vcore. This module only registers its components; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_transforms() -> list[Component]:
    return [
        Component("fp8", "vcore_quant.fp8:FP8", "Linear layers in E4M3"),
        Component("int8", "vcore_quant.int8:INT8", "Linear layers in rotated INT8"),
        Component("nvfp4", "vcore_quant.nvfp4:NVFP4", "Linear layers in 4 bits"),
    ]


@hookimpl
def vcore_weight_formats() -> list[Component]:
    return [
        Component("comfyui", "vcore_quant.safetensors_files:read", "FP8, INT8 and NVFP4, also from ModelOpt"),
        Component("gguf", "vcore_quant.gguf_files:read", "Q2_K to Q8_0"),
    ]


@hookimpl
def vcore_commands() -> list[Component]:
    return [Component("quantize", "vcore_quant.command:quantize", "Write a DiT or a text encoder in low bits")]
