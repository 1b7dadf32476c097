"""The models and LoRAs that are served, by the names that clients know."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError, suggest
from vcore.files import user_path
from vcore.pipeline import LoadOptions, Pipeline
from vcore_serve.errors import Refusal
from vcore_serve.settings import Settings

_NAMED = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
_LORA = re.compile(r"(?P<name>.+?)(:(?P<strength>[^:@]*))?(@(?P<expert>[0-9]{1,3}))?", re.DOTALL)
_MOST_LORAS = 8
# A client's setting takes the place of an operator's default that says the same in another way.
_RIVALS = ({"seconds", "num_frames"}, {"sigmas", "timesteps", "num_inference_steps"})


@dataclass(frozen=True)
class Served:
    """`defaults` are the operator's, for requests."""

    name: str
    pipe: Pipeline
    options: Mapping[str, Any]
    defaults: Mapping[str, Any]

    def under(self, given: Mapping[str, Any]) -> dict[str, Any]:
        displaced = {name for rivals in _RIVALS if rivals & given.keys() for name in rivals}
        return {name: value for name, value in self.defaults.items() if name not in displaced} | dict(given)


def open_models(settings: Settings, ranks: int = 1) -> dict[str, Served]:
    """Their weights are not loaded."""
    options = {name: value for name, value in settings.values.items() if name in LoadOptions.model_fields}
    defaults = {name: value for name, value in settings.values.items() if name not in options}
    options |= {"num_gpus": ranks, **({"sp_size": None, "tp_size": None} if ranks == 1 else {})}
    if "dp_size" in options:
        raise VcoreError("a worker's GPUs make one video at a time, so leave out dp_size. Start a worker for each GPU")
    models: dict[str, Served] = {}
    for given in settings.models or [""]:
        named = None if user_path(given).exists() else _NAMED.fullmatch(given)
        pipe = Pipeline(source := named[2] if named else given or None, **options)
        if (name := named[1] if named else pipe.checkpoint.describe()["model"]) in models:
            raise VcoreError(f"two models are named {name}. Rename one, as in: -m other={source}")
        if own := defaults.keys() & {"prompt", *pipe.request_type.inputs()}:
            raise VcoreError(f"{min(own)} is for each request to give, so leave it out")
        pipe.defaults(**defaults)
        models[name] = Served(name, pipe, {**options, "model": source}, defaults)
    return models


def lora_files(folder: Path | None) -> dict[str, Path]:
    """Read afresh each time, so that the operator can add some while the server runs."""
    files = sorted(folder.rglob("*.safetensors")) if folder else []
    return {file.relative_to(folder or "").with_suffix("").as_posix(): file for file in files if file.is_file()}


def located_loras(given: Any, folder: Path | None) -> list[dict[str, Any]]:
    """From `NAME[:STRENGTH][@EXPERT]`, or a list of those, to what a request takes. No name becomes part of a path."""
    texts, files, loras = given if isinstance(given, list) else [given], lora_files(folder), []
    if len(texts) > _MOST_LORAS or not all(isinstance(text, str) and text for text in texts):
        raise Refusal.of("lora", f"it is NAME or NAME:STRENGTH, or a list of at most {_MOST_LORAS} of those")
    for text in texts:
        match = None if text in files else _LORA.fullmatch(text)
        fields = {name: value for name, value in match.groupdict().items() if value} if match else {"name": text}
        if (name := fields.pop("name").removesuffix(".safetensors")) not in files:
            raise Refusal.of("lora", f"this server has none named {name!r:.80}. {suggest(name[:200], files)}")
        loras.append({"file": str(files[name]), **fields})
    return loras
