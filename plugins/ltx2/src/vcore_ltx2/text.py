"""Gemma, from transformers, and diffusers' connectors, which turn all its layers into a prompt for each stream."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import Config, build_from
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream
from vcore.namemap import NameMap
from vcore.parallel.tensor import Colwise, decoder_plan
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore.stage import Run
from vcore.tensorfile import StoredTensor, read_headers
from vcore.tokens import read_tokenizer, token_batch
from vcore_ltx2.connectors import bundled
from vcore_ltx2.spec import AUDIO, ConnectorsConfig, LTX2Request

log = logging.getLogger("vcore")

TEXT_PARTS = ("tokenizer", "text_encoder", "connectors")
_LANGUAGE_MODEL = re.compile(r"((.*\.)?language_model\.)?(model\.)?(?P<name>(embed_tokens|layers|norm)\..*)")


class _Index(Config):
    weight_map: dict[str, str]


class _LanguageModel(Weights):
    """Leaves out Gemma's vision tower, and the prefix, which depends on the version of transformers that saved it."""

    def _own_shards(self, checkpoint: Checkpoint) -> list[str]:
        """LTX-2's folder has a second set under diffusers' file names. Its pipeline reads transformers', as we must."""
        index = f"{self.folder}/model.safetensors.index.json"
        both = checkpoint.has(index) and checkpoint.has(index.replace("/model.", "/diffusion_pytorch_model."))
        if not both or self.folder in checkpoint.single_files:
            return []
        shards = _Index.read(checkpoint, index).weight_map.values()
        return sorted({f"{self.folder}/{Path(shard).name}" for shard in shards})

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return self._own_shards(checkpoint) or super().files(checkpoint)

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        shards = [checkpoint.folder / shard for shard in self._own_shards(checkpoint)]
        stored = read_headers(shards) if shards else super().stored(checkpoint)
        return {match["name"]: tensor for name, tensor in stored.items() if (match := _LANGUAGE_MODEL.fullmatch(name))}


def _read_tokenizer(folder: str) -> Any:
    from transformers import GemmaTokenizer

    return read_tokenizer(GemmaTokenizer, folder, "tokenizer.json or tokenizer.model")


def _build_gemma(config: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModel

    if not str(config.get("model_type")).startswith("gemma"):
        raise ValueError(f"LTX-2's text encoder is a Gemma, not {config.get('model_type')}")
    text = AutoConfig.for_model(**config).get_text_config()
    return AutoModel.from_config(text, trust_remote_code=False)  # type: ignore[no-untyped-call]


def _make_buffers(gemma: Any) -> None:
    device = gemma.embed_tokens.weight.device
    gemma.rotary_emb = type(gemma.rotary_emb)(gemma.config).to(device)
    gemma.embed_tokens.embed_scale = torch.tensor(gemma.config.hidden_size**0.5, device=device)


def parts(checkpoint: Checkpoint, config: ConnectorsConfig, runtime: Runtime) -> dict[str, Part]:
    from diffusers import LTX2TextConnectors

    gemma = build_from(checkpoint, "text_encoder", _build_gemma)
    made, taken = (
        (len(gemma.layers) + 1, gemma.config.hidden_size),
        (config.text_proj_in_factor, config.caption_channels),
    )
    if made != taken:
        raise VcoreError(f"{checkpoint.name}: the text encoder's states are {made}, and the connectors take {taken}")
    connectors = build_from(checkpoint, "connectors", LTX2TextConnectors.from_config)
    blocks = [*connectors.video_connector.transformer_blocks, *connectors.audio_connector.transformer_blocks]
    # Gemma's activations overflow float16.
    dtype = torch.bfloat16 if runtime.dtype == torch.float16 else runtime.dtype
    loading: dict[str, Any] = {
        "finish": _make_buffers,
        "blocks": list(gemma.layers),
        "tensor_plan": decoder_plan(gemma),
    }
    plan = {name: Colwise.gathered(x) for name, x in connectors.named_modules() if isinstance(x, nn.Linear)}
    return {
        "tokenizer": Files("tokenizer", _read_tokenizer),
        "text_encoder": _LanguageModel("text_encoder", gemma, NameMap(), dtype, encodes_text=True, **loading),
        "connectors": bundled(
            Weights("connectors", connectors, dtype=dtype, blocks=blocks, tensor_plan=plan), checkpoint
        ),
    }


def encode_text(text: str, what: str, part: Callable[[str], Any], limit: int, device: torch.device) -> ByStream[Tensor]:
    """[1, limit, features] for each stream."""
    tokenizer, gemma, connectors = map(part, TEXT_PARTS)
    ids = tokenizer(text.strip(), verbose=False).input_ids
    if len(ids) > limit:
        log.warning(f"the {what} has {len(ids)} tokens and was cut to max_sequence_length, {limit}: {text[:40]!r}...")
        ids = ids[:limit]
    # Gemma is causal and its positions are relative, so only the connectors need padding.
    tokens = token_batch(ids or [0], gemma, device)  # A text of no tokens is masked whole.
    layers = gemma(tokens, output_hidden_states=True, use_cache=False).hidden_states
    states = torch.stack(layers, -1).flatten(2)
    mask = (torch.arange(limit, device=device)[None] >= limit - len(ids)).long()
    video, audio, _ = connectors(F.pad(states, (0, 0, limit - states.shape[1], 0)), mask, padding_side="left")
    return ByStream({VIDEO: video, AUDIO: audio})


def encode_prompts(texts: Mapping[str, str], run: Run) -> list[ByStream[Tensor]]:
    limit = cast(LTX2Request, run.request).max_sequence_length
    return [encode_text(text, what, run.part, limit, run.runtime.device) for what, text in texts.items()]
