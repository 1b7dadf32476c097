"""What makes two requests the same video."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from vcore.files import user_path
from vcore.lora._dialects import locate, peft_settings
from vcore.pipeline import Pipeline
from vcore.request import Request

# Where a video was computed does not make it a different video.
_INCIDENTAL = ("device", "kernels", "attention_kernel")


def _hashed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class AskedFor:
    """All that decides a pipeline's video, as text. The weights and other files count by their contents."""

    def __init__(self, pipe: Pipeline) -> None:
        self._pipe, self._weights = pipe, pipe.checkpoint.fingerprint()
        files = {name: user_path(value) for name, value in pipe._backend.options if isinstance(value, Path)}
        self._files = {name: _hashed(file) if file.is_file() else str(file) for name, file in files.items()}
        paths = (locate(lora.file) for lora in pipe._loras)
        self._loras = [(_hashed(path), peft_settings(path)[0]) for path in paths]

    def __call__(self, request: Request, ignoring: Collection[str]) -> str:
        plan = {**self._pipe.describe(request), "model": self._weights}
        plan["attention_options"].pop("kernel", None)
        plan["attention_options"] |= self._files
        plan |= dict.fromkeys(self._pipe.checkpoint.single_files)  # The fingerprint covers them.
        for lora, contents in zip(plan.get("lora", ()), self._loras, strict=True):
            lora["file"] = contents
        if request.image:
            plan["image"] = hashlib.sha256(request.image.tobytes()).hexdigest()
        return json.dumps({key: plan[key] for key in plan.keys() - {*_INCIDENTAL, *ignoring}}, sort_keys=True)
