"""What makes two requests the same video."""

import json
from collections.abc import Collection

from vcore.lora._alpha import peft_settings
from vcore.lora._files import locate
from vcore.pipeline import Pipeline
from vcore.request import Request

# Where a video was computed does not make it a different video.
_INCIDENTAL = ("device", "kernels", "attention_kernel")


def _unnamed(value: dict[str, object]) -> dict[str, object]:
    return {"sha256": value["sha256"]} if "sha256" in value else value


class AskedFor:
    """All that decides a pipeline's video, as text. The weights and other files count by their contents."""

    def __init__(self, pipe: Pipeline) -> None:
        self._pipe = pipe
        self._weights = pipe.checkpoint.fingerprint(), [peft_settings(locate(lora.file))[0] for lora in pipe._loras]

    def __call__(self, request: Request, ignoring: Collection[str]) -> str:
        plan = json.loads(json.dumps(self._pipe.describe(request)), object_hook=_unnamed) | {"model": self._weights}
        plan["attention_options"].pop("kernel", None)
        return json.dumps({key: plan[key] for key in plan.keys() - {*_INCIDENTAL, *ignoring}}, sort_keys=True)
