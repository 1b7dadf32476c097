"""ComfyUI nodes that talk to `vcore serve`. This folder is copied into ComfyUI, and imports nothing of vcore."""

from .nodes import Generate, Input, Setting

NODE_CLASS_MAPPINGS = {"VcoreGenerate": Generate, "VcoreSetting": Setting, "VcoreInput": Input}
NODE_DISPLAY_NAME_MAPPINGS = {
    "VcoreGenerate": "vcore Generate Video",
    "VcoreSetting": "vcore Setting",
    "VcoreInput": "vcore Input",
}
