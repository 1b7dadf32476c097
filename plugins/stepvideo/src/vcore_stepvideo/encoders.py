"""The tokenizers, and text through both encoders. Slow imports wait until a part is read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore.tokens import read_tokenizer
from vcore_stepvideo import names
from vcore_stepvideo.spec import CLIPConfig, LLMConfig
from vcore_stepvideo.step_llm import StepLLM

log = logging.getLogger("vcore")

LLM_TOKENS, CLIP_TOKENS = 320, 77
_BOS, _EOS = 1, 2
_PIECES = "step1_chat_tokenizer.model"


@dataclass(frozen=True)
class Text:
    """One text as the DiT takes it: Step-LLM's unpadded [1, tokens, channels], and CLIP's [1, 77, channels]."""

    llm: Tensor
    clip: Tensor


def _check_vocabulary(folder: str, tokens: int, embeddings: int) -> None:
    if tokens > embeddings:
        raise VcoreError(f"the tokenizer in {folder} has {tokens} tokens, but its encoder only {embeddings}")


def tokenizer(config: LLMConfig) -> Part:
    def read(folder: str) -> Any:
        from sentencepiece import SentencePieceProcessor

        loaded = SentencePieceProcessor(model_file=str(Path(folder, _PIECES)))
        _check_vocabulary(folder, len(loaded), config.padded_vocab_size)
        return loaded

    return Files("step_llm", read, (_PIECES,))


def clip_tokenizer(config: CLIPConfig) -> Part:
    def read(folder: str) -> Any:
        from transformers import BertTokenizer

        loaded = read_tokenizer(BertTokenizer, folder, "vocab.txt")
        if "a" not in loaded.get_vocab():
            raise ValueError("vocab.txt holds no vocabulary")
        _check_vocabulary(folder, len(loaded), config.vocab_size)
        return loaded

    return Files("hunyuan_clip/tokenizer", read, ("vocab.txt", "*.json"))


def text_encoder(config: LLMConfig, runtime: Runtime) -> Part:
    # It was trained in bfloat16 and has no final norm, so nothing keeps it within float16's range.
    dtype, module = torch.float32 if runtime.dtype == torch.float32 else torch.bfloat16, StepLLM(config)
    return Weights("step_llm", module, names.LLM, dtype, blocks=list(module.blocks), encodes_text=True)


def llm_ids(text: str, tokenizer: Any) -> list[int]:
    pieces, most = tokenizer.encode(text), LLM_TOKENS - 2
    if len(pieces) > most:
        log.warning(f"a prompt has {len(pieces)} tokens and was cut to Step-LLM's {most}: {text[:40]!r}...")
    return [_BOS, *pieces[:most], _EOS]


def clip_inputs(prompt: str, suffix: str, tokenizer: Any) -> dict[str, Tensor]:
    """The suffix alone nearly fills CLIP's window, so only cutting the prompt itself earns a warning."""
    count, most = len(tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids), CLIP_TOKENS - 2
    if count > most:
        log.warning(
            f"a prompt has {count} tokens and was cut to CLIP's {most}, though Step-LLM reads on: {prompt[:40]!r}..."
        )
    padded = tokenizer(prompt + suffix, padding="max_length", max_length=CLIP_TOKENS, truncation=True)
    return {name: torch.tensor([padded[name]]) for name in ("input_ids", "attention_mask")}


def encode_texts(
    texts: Sequence[tuple[str, str]], tokenizer: Any, llm: nn.Module, clip_tokenizer: Any, clip: Any
) -> list[Text]:
    """Each of `texts` is a prompt and the suffix to append to it, which may be empty."""
    states = llm([llm_ids(prompt + suffix, tokenizer) for prompt, suffix in texts])
    encoded = []
    for (prompt, suffix), state in zip(texts, states, strict=True):
        inputs = {name: x.to(clip.device) for name, x in clip_inputs(prompt, suffix, clip_tokenizer).items()}
        encoded.append(Text(state[None], clip(**inputs).last_hidden_state))
    return encoded
