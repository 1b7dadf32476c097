"""Tiny decoders, which `--decoder FILE` and previews run in place of a model's own; interpolation and upscaling."""

from vcore.plugins import Component, hookimpl

VCORE_API = 1


@hookimpl
def vcore_stages() -> list[Component]:
    return [
        Component("decoder", "vcore_enhance.taehv.stage:TinyDecode", "TAEHV, for --decoder FILE and previews"),
        Component("interpolate", "vcore_enhance.interpolate:Interpolate", "More frames a second, from an ONNX file"),
        Component("upscale", "vcore_enhance.upscale:Upscale", "Larger frames, from an ONNX file"),
    ]
