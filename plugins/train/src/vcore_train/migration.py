"""Brings a checkpoint of version 1 up to version 2.

Version 1 has no checksums and no settings, and knows its model and data by samples of their files.
"""

import hashlib
import io
import logging
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore_train.config_file import load_config
from vcore_train.data.columns import shape_of, tensor_names
from vcore_train.data.dataset import Dataset, labels_of
from vcore_train.data.shards import open_parquet

log = logging.getLogger("vcore")


def check_tensors(path: Path, index: Metadata) -> None:
    """PyTorch stores each tensor as a ZIP archive. Those have checksums, which its own reader does not look at."""
    for stored in index.storage_data.values():
        with (path / stored.relative_path).open("rb") as file:
            file.seek(stored.offset)
            if zipfile.ZipFile(io.BytesIO(file.read(stored.length))).testzip():
                raise ValueError(f"{stored.relative_path} does not match its checksum")


def training_settings(path: Path) -> dict[str, Any] | None:
    """From the resolved config, if the checkpoint still lies in its run's folder."""
    try:
        return load_config(path.absolute().parent.parent / "resolved.yaml").training_settings()
    except VcoreError:
        return None


def _samples(path: Path, count: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for number in range(count):
            file.seek(path.stat().st_size * number // count)
            yield file.read(length)


def _model_fingerprint(checkpoint: Checkpoint) -> str:
    if checkpoint.hub_id:
        return checkpoint.folder.name
    digest, patterns = hashlib.sha256(), ("*/*.safetensors", "*/*.json", "*/*/*.bin")
    for path in sorted(path for pattern in patterns for path in checkpoint.folder.glob(pattern) if path.is_file()):
        digest.update(b"".join(_samples(path, 64, 4096)))
    return digest.hexdigest()


def _data_fingerprint(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for path in dataset.files:
        with open_parquet(path) as file:
            present = file.schema_arrow.names
            names = [name for name in tensor_names(present) if f"{name}_shape" in present]
            for cells in file.read([name for name in present if not name.endswith("_bytes")]).to_pylist():
                shapes = tuple((name, shape) for name in names if (shape := shape_of(name, cells[f"{name}_shape"])))
                digest.update(ascii((labels_of(cells), shapes, cells.get("digest"))).encode())
        if "digest" not in present:
            digest.update(b"".join(_samples(path, 32, 512)))
    return digest.hexdigest()


def upgraded_identity(run: Mapping[str, Any], dataset: Dataset, models: Mapping[str, Checkpoint]) -> dict[str, Any]:
    """With today's fingerprints in the place of those that match this data and these roles' models."""
    upgraded = dict(run)
    if run.get("data") == _data_fingerprint(dataset):
        upgraded["data"] = dataset.fingerprint
    if run.get("model") == {role: _model_fingerprint(model) for role, model in models.items()}:
        upgraded["model"] = {role: model.fingerprint() for role, model in models.items()}
    if "sta" in run.get("attention", {}).values():
        log.warning(
            "a checkpoint of version 1 was trained with dense attention unless it had dense_steps=0 or a strategy. "
            "Further steps and the export use STA's windows; `vcore run --attention dense` samples without them"
        )
    return upgraded
