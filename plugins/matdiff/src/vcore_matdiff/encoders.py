"""SD3's text encoders, which come from transformers. Its slow import waits until a part is built."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.errors import VcoreError
from vcore.namemap import NameMap
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore.tokens import token_batch
from vcore_matdiff.spec import Spec

log = logging.getLogger("vcore")


def text_parts(spec: Spec) -> list[str]:
    return [kind + suffix for suffix in ("", "_2", "_3")[: 2 + spec.has_t5] for kind in ("tokenizer", "text_encoder")]


def _tokenizer(folder: str, kind: str) -> Part:
    """By its class, as diffusers reads it: the second CLIP pads with a token that only its settings name."""

    def read(path: str) -> Any:
        import transformers

        tokenizer = getattr(transformers, kind).from_pretrained(path)
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise ValueError("it has no vocabulary")
        return tokenizer

    return Files(folder, read)


def _built(checkpoint: Checkpoint, folder: str, kind: Any) -> Any:
    def build(config: dict[str, Any]) -> Any:
        # A file that names an attention kernel could make transformers fetch and run it.
        return kind(
            kind.config_class.from_dict({name: x for name, x in config.items() if "_implementation" not in name})
        )

    return build_from(checkpoint, folder, build)


def parts(checkpoint: Checkpoint, spec: Spec, runtime: Runtime) -> dict[str, Part]:
    from transformers import CLIPTextModelWithProjection, T5EncoderModel

    def number_positions(model: Any) -> None:
        table = model.text_model.embeddings.position_embedding.weight
        model.text_model.embeddings.position_ids = torch.arange(len(table), device=table.device)[None]

    found: dict[str, Part] = {}
    clips = {suffix: _built(checkpoint, f"text_encoder{suffix}", CLIPTextModelWithProjection) for suffix in ("", "_2")}
    for suffix, clip in clips.items():
        found[f"tokenizer{suffix}"] = _tokenizer(f"tokenizer{suffix}", "CLIPTokenizer")
        names, folder = NameMap(unused=["*.position_ids"]), f"text_encoder{suffix}"
        found[folder] = Weights(folder, clip, names, torch.float32, finish=number_positions)
    if (pooled := sum(clip.config.projection_dim for clip in clips.values())) != spec.dit.pooled_projection_dim:
        wanted = spec.dit.pooled_projection_dim
        raise VcoreError(f"{checkpoint.name}: the CLIPs make {pooled} features, and the transformer takes {wanted}")
    if spec.has_t5:
        t5, names = (
            _built(checkpoint, "text_encoder_3", T5EncoderModel),
            NameMap(unused=["encoder.embed_tokens.weight"]),
        )
        dtype = torch.float32 if runtime.dtype == torch.float32 else torch.bfloat16  # T5 overflows float16.
        found["tokenizer_3"] = _tokenizer("tokenizer_3", "T5Tokenizer")
        found["text_encoder_3"] = Weights(
            "text_encoder_3", t5, names, dtype, blocks=list(t5.encoder.block), encodes_text=True
        )
    return found


def encode_text(text: str, spec: Spec, part: Callable[[str], Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """[tokens, width] and the CLIPs' summary. SD3 was trained on the padding too, so that stays."""

    def encode(suffix: str, length: int, **options: Any) -> Any:
        tokenizer, encoder = part(f"tokenizer{suffix}"), part(f"text_encoder{suffix}")
        if (count := len(tokenizer(text, verbose=False).input_ids)) > length and suffix != "_2":
            log.warning(f"{'T5' if suffix else 'CLIP'} reads only {length} of the {count} tokens of {text[:40]!r}...")
        ids = tokenizer(text, padding="max_length", max_length=length, truncation=True).input_ids
        return encoder(token_batch(ids, encoder, device), **options)

    clips = [encode(suffix, spec.clip_tokens, output_hidden_states=True) for suffix in ("", "_2")]
    words, length = torch.cat([clip.hidden_states[-2][0] for clip in clips], 1), spec.dit.matdiff.max_sequence_length
    words = F.pad(words, (0, spec.dit.joint_attention_dim - words.shape[1]))
    t5 = encode("_3", length)[0][0].float() if spec.has_t5 else words.new_zeros(length, words.shape[1])
    return torch.cat([words, t5]), torch.cat([clip.text_embeds[0] for clip in clips])
