"""Reads tokenizers as their files define them, and refuses those that cannot work."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore.errors import VcoreError

__all__ = ["read_tokenizer", "token_batch"]


def _whole_file(file: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), truncation_side="right", padding_side="right")
    padding = [token for token in ("<pad>", "[PAD]", "<|endoftext|>") if token in tokenizer.get_added_vocab()]
    tokenizer.pad_token = next(iter(padding), None)
    return tokenizer


def _converted(kind: Any, folder: str) -> Any:
    """transformers takes the unknown token of every Unigram vocabulary to be the third, as it is in T5's."""
    tokenizer = kind.from_pretrained(folder)
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    if state["model"]["type"] == "Unigram":
        state["model"]["unk_id"] = tokenizer.unk_token_id
        tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer).from_str(json.dumps(state)).model
    return tokenizer


def read_tokenizer(kind: Any, folder: str, files: str) -> Any:
    """The folder's tokenizer.json as it is, or else a tokenizer of the class `kind`, whose vocabulary is in `files`.

    transformers' classes keep only the vocabulary of a tokenizer.json, and impose their own rules on it.
    """
    file = Path(folder, "tokenizer.json")
    tokenizer = _whole_file(file) if file.is_file() else _converted(kind, folder)
    # With no vocabulary file, transformers quietly makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"it has no vocabulary ({files})")
    return tokenizer


def token_batch(ids: Sequence[int], encoder: Any, device: torch.device) -> Tensor:
    """[1, tokens] for a text encoder. On a GPU, an id past its `config.vocab_size` would end all use of the card."""
    if max(ids, default=0) >= (known := encoder.config.vocab_size):
        raise VcoreError(
            f"the tokenizer and the text encoder are of different models: it gave the token {max(ids)}, "
            f"and {type(encoder).__name__} knows {known}"
        )
    return torch.tensor([ids], device=device)
