"""Every random choice derives from the run's seed and its own place in the run, so there is no state to save."""

import hashlib

import torch


def generator_for(seed: int, *place: object) -> torch.Generator:
    digest = hashlib.blake2b(repr((seed, *place)).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))
