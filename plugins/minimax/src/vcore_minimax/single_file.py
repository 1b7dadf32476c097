"""Tells a MiniMax-H3 DiT by its tensors. The published checkpoint has the rest."""

from vcore.checkpoint import Checkpoint, Layout
from vcore.errors import VcoreError

# By MiniMax's and ComfyUI's names, and by diffusers'.
_MARKS = (
    {"video_patch_proj.weight", "audio_patch_proj.weight", "condition_proj.weight"},
    {"audio_proj_in.weight", "context_embedder.weight", "token_refiner.final_norm.weight"},
)
_USUAL = {
    "text_encoder": r"qwen3vl_32b_minimax_h3_(bf16|int8_convrot|nvfp4_awq)",
    "vae": r"minimax_h3_video_vae_(fp16|int8_convrot)",
    "audio_vae": "minimax_h3_audio_vae_fp32",
}


def find(checkpoint: Checkpoint) -> Layout | None:
    if not checkpoint.file or not any(marks <= checkpoint.tensors("transformer").keys() for marks in _MARKS):
        return None
    name = checkpoint.file.name.lower()
    if "fast" in name or checkpoint.trained_attention("transformer"):
        raise VcoreError(
            f"{checkpoint.name} seems to be a FastH3, whose steps only its own checkpoint knows. "
            "Name that as the model, and this file as its transformer"
        )
    # The two tasks' DiTs have the same tensors.
    return Layout("MiniMaxAI/MiniMax-H3", usual_files=_USUAL, options={"task": "ref2va"} if "ref2va" in name else {})
