"""Wan in other layouts than diffusers': a DiT's one file, and Wan-AI's original repositories."""

from vcore.checkpoint import Checkpoint, Layout
from vcore_wan.layouts import original, single_file


def find(checkpoint: Checkpoint) -> Layout | None:
    return single_file.layout(checkpoint) if checkpoint.file else original.layout(checkpoint)
