"""Tells a HunyuanVideo DiT by its tensors, and which published checkpoint has the rest."""

import re

from vcore.checkpoint import Checkpoint, Layout

# By Tencent's and ComfyUI's names, and by diffusers'. Version 1.5 has no single blocks.
_MARKS = (
    ("img_in.proj.weight", "txt_in.input_embedder.weight", "single_blocks.0.linear1.weight"),
    ("x_embedder.proj.weight", "context_embedder.proj_in.weight", "single_transformer_blocks.0.proj_mlp.weight"),
)
_OWNER = "hunyuanvideo-community"
_USUAL = {"text_encoder_2": "clip_l", "vae": r"hunyuan_video_vae(_(bf16|fp16|fp32))?"}


def find(checkpoint: Checkpoint) -> Layout | None:
    if not checkpoint.file:
        return None
    tensors, name = checkpoint.tensors("transformer"), checkpoint.file.name.lower()
    patch = next((tensors[marks[0]].shape for marks in _MARKS if tensors.keys() >= {*marks}), ())
    if len(patch) != 5:
        return None
    # An image's latents and a mask double the channels and add one. No tensor tells the other kinds apart.
    if patch[1] % 2 or re.search(r"i2v|image.to.video", name):
        base = f"{_OWNER}/HunyuanVideo-I2V" + "-33ch" * (patch[1] % 2)
        return Layout(base, prefixes={"vae": "vae."}, usual_files=_USUAL)
    base = "FastVideo/FastHunyuan-diffusers" if "fast" in name else f"{_OWNER}/HunyuanVideo"
    return Layout(
        base, prefixes={"vae": "vae."}, usual_files=_USUAL | {"text_encoder": r"llava_llama3_(fp16|bf16|fp8.*)"}
    )
