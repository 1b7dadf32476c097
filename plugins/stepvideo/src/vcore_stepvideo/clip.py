"""Hunyuan-CLIP's text encoder, which is a BERT and is published only as a pickle."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.files import LFS_ADVICE, LFS_POINTER
from vcore.namemap import NameMap, Piece, Rule
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore.tensorfile import FLOATS, StoredTensor
from vcore.weights import check_tensors
from vcore_stepvideo.spec import CLIP_FOLDER, CLIPConfig

_PICKLE, _SAFETENSORS = f"{CLIP_FOLDER}/pytorch_model.bin", f"{CLIP_FOLDER}/model.safetensors"
_FORMATS = {getattr(torch, dtype): name for name, (dtype, _) in FLOATS.items()}


def read_pickle(path: Path) -> dict[str, Tensor]:
    """Nothing in the file is run. The tensors are mapped rather than read, unless it is of the format before zip."""
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise VcoreError(f"{path} {LFS_ADVICE}")
    except OSError as error:
        raise VcoreError(f"cannot read {path}, and there is no model.safetensors: {error.strerror}") from None
    # PyTorch's own messages advise turning the protection off, so they are not passed on.
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise VcoreError(f"{path} is damaged or holds objects other than tensors, which could run code") from None
    except Exception as error:  # A damaged file fails wherever the reader first trips.
        raise VcoreError(f"{path} is damaged or truncated ({type(error).__name__}). Download it again") from None
    if not isinstance(state, dict):
        raise VcoreError(f"{path} must hold tensors by name, not a {type(state).__name__}")
    return {
        name: value
        for name, value in state.items()
        if isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    }


class _BertWeights(Weights):
    """Takes the safetensors file if there is one. Either file may hold the rest of CLIP too."""

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return [_SAFETENSORS, _PICKLE]

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        if checkpoint.has(_SAFETENSORS):
            return super().stored(checkpoint)
        # These serve only to check names and shapes: a pickle's tensors have no offset to stream from.
        path = checkpoint.folder / _PICKLE
        return {
            name: StoredTensor(path, _FORMATS.get(value.dtype, str(value.dtype)), tuple(value.shape), -1)
            for name, value in read_pickle(path).items()
        }

    def pieces(self, checkpoint: Checkpoint) -> tuple[list[Piece], Mapping[str, StoredTensor]]:
        stored = self.stored(checkpoint)
        prefix = "bert." if any(name.startswith("bert.") for name in stored) else ""
        self.names = NameMap(Rule("{part}", prefix + "{part}"), unused=["*"])
        return check_tensors(self.module, self.names, stored, str(checkpoint.folder / CLIP_FOLDER)), stored

    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> nn.Module:
        if checkpoint.has(_SAFETENSORS):
            return super().load(checkpoint, runtime)
        self.check(checkpoint)
        state = self.names.from_stored(read_pickle(checkpoint.folder / _PICKLE), self.module.state_dict())
        state = {name: value.to(runtime.device, torch.float32, copy=True) for name, value in state.items()}
        self.module.load_state_dict(state, assign=True)
        _fill_buffers(self.module)
        return self.module.requires_grad_(False).eval()


def _fill_buffers(bert: Any) -> None:
    """No file holds these, so they would stay on the meta device."""
    table = bert.embeddings.position_embeddings.weight
    bert.embeddings.position_ids = torch.arange(len(table), device=table.device)[None]
    bert.embeddings.token_type_ids = torch.zeros_like(bert.embeddings.position_ids)


def clip_encoder(config: CLIPConfig) -> Part:
    from transformers import BertConfig, BertModel

    module = BertModel(BertConfig(**config.model_dump()), add_pooling_layer=False)
    return _BertWeights(CLIP_FOLDER, module, dtype=torch.float32, finish=_fill_buffers)
