"""Many ranks, on torch.distributed. This module reads the environment alone, and imports no torch."""

import os

__all__ = ["rank", "world_size"]


def world_size() -> int:
    """How many ranks torchrun or `--num-gpus` started."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and "RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0
