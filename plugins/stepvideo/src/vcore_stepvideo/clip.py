"""Hunyuan-CLIP's text encoder, which is a BERT and is published only as a pickle."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vcore.checkpoint import Checkpoint
from vcore.namemap import NameMap, Piece, Rule
from vcore.parts import Part, Weights
from vcore.tensorfile import StoredTensor
from vcore.weights import check_tensors
from vcore_stepvideo.spec import CLIP_FOLDER, CLIPConfig

_PICKLE, _SAFETENSORS = f"{CLIP_FOLDER}/pytorch_model.bin", f"{CLIP_FOLDER}/model.safetensors"


class _BertWeights(Weights):
    """Takes the safetensors file if there is one. Either file may hold the rest of CLIP too."""

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return [_SAFETENSORS, _PICKLE]

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        file = checkpoint.folder / (_SAFETENSORS if checkpoint.has(_SAFETENSORS) else _PICKLE)
        return Weights(self.folder, self.module, file=file).stored(checkpoint)

    def pieces(self, checkpoint: Checkpoint) -> tuple[list[Piece], Mapping[str, StoredTensor]]:
        stored = self.stored(checkpoint)
        prefix = "bert." if any(name.startswith("bert.") for name in stored) else ""
        self.names = NameMap(Rule("{part}", prefix + "{part}"), unused=["*"])
        return check_tensors(self.module, self.names, stored, str(checkpoint.folder / CLIP_FOLDER)), stored


def _fill_buffers(bert: Any) -> None:
    """No file holds these, so they would stay on the meta device."""
    table = bert.embeddings.position_embeddings.weight
    bert.embeddings.position_ids = torch.arange(len(table), device=table.device)[None]
    bert.embeddings.token_type_ids = torch.zeros_like(bert.embeddings.position_ids)


def clip_encoder(config: CLIPConfig) -> Part:
    from transformers import BertConfig, BertModel

    module = BertModel(BertConfig(**config.model_dump()), add_pooling_layer=False)
    return _BertWeights(CLIP_FOLDER, module, dtype=torch.float32, finish=_fill_buffers)
