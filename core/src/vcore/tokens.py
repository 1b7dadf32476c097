"""Checks on transformers' tokenizers, which accept files that cannot work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.errors import VcoreError

__all__ = ["read_tokenizer", "token_batch"]


def read_tokenizer(kind: Any, folder: str, files: str) -> Any:
    """A tokenizer of the class `kind`. `files` tells the user which ones hold its vocabulary."""
    tokenizer = kind.from_pretrained(folder)
    # With no vocabulary file, transformers quietly makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise VcoreError(f"{folder} has no vocabulary ({files})")
    return tokenizer


def token_batch(ids: Sequence[int], encoder: Any, device: torch.device) -> Tensor:
    """[1, tokens] for one of transformers' encoders. On a GPU, an id past its table would end all use of the card."""
    if max(ids, default=0) >= (known := encoder.config.vocab_size):
        raise VcoreError(
            f"the tokenizer and the text encoder are of different models: it gave the token {max(ids)}, "
            f"and {type(encoder).__name__} knows {known}"
        )
    return torch.tensor([ids], device=device)
