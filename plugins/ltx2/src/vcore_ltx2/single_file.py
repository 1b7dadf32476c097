"""Tells an LTX-2 DiT by its tensors, and which published checkpoint has the rest."""

from vcore.checkpoint import Checkpoint, Layout

_BLOCK = "transformer_blocks.0"


def find(checkpoint: Checkpoint) -> Layout | None:
    if not checkpoint.file:
        return None
    tensors = checkpoint.tensors("transformer")
    if f"{_BLOCK}.audio_to_video_attn.to_q.weight" not in tensors:
        return None
    distilled = "distill" in checkpoint.file.name.lower()  # The two kinds have the same tensors.
    if f"{_BLOCK}.attn1.to_gate_logits.weight" not in tensors:
        base = "Lightricks/LTX-2"
    elif f"{_BLOCK}.ff.net.2.bias" in tensors:
        base = "diffusers/LTX-2.3-Distilled-Diffusers" if distilled else "diffusers/LTX-2.3-Diffusers"
    else:
        base = "Lightricks/LTX-2.5-Diffusers"
    return Layout(base, options={"variant": "distilled" if distilled else "full"})
