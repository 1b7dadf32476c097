"""The nodes. `Setting` and `Input` form a chain that gives `Generate` whatever else its model takes."""

import io
import time
from contextlib import suppress
from typing import Any

from PIL import Image

from .client import Client, ServerError
from .media import audio_urls, image_urls, video_url

Fields = tuple[tuple[str, Any], ...]

_MORE = ("VCORE_FIELDS", {"tooltip": "Further settings and inputs"})
_POLL_SECONDS, _SECONDS_TO_RETURN = 0.1, 120
_PREVIEW_SIDE = 512


def _number(kind: str, most: int, step: float = 1) -> tuple[str, dict[str, Any]]:
    return kind, {"default": 0, "min": 0, "max": most, "step": step, "tooltip": "0 leaves it to the model"}


def _wait(client: Client, id: str) -> None:
    """Until the video is there. The job outlives a restart of the server, and so does the waiting."""
    from comfy.model_management import throw_exception_if_processing_interrupted
    from comfy.utils import ProgressBar

    bar, shown, heard = ProgressBar(100), 0, time.monotonic()
    while True:
        throw_exception_if_processing_interrupted()
        time.sleep(_POLL_SECONDS)
        try:
            video, heard = client.json(f"videos/{id}"), time.monotonic()
        except ServerError as error:
            if (error.status or 500) < 500 or time.monotonic() > heard + _SECONDS_TO_RETURN:
                raise
            continue
        if video["status"] == "failed":
            raise ServerError(video["error"]["message"])
        if video["progress"] != shown:
            shown, preview = video["progress"], None
            with suppress(ServerError):
                picture = Image.open(io.BytesIO(client.read(f"videos/{id}/content?variant=preview")))
                preview = "JPEG", picture.convert("RGB"), _PREVIEW_SIDE
            bar.update_absolute(shown, 100, preview)
        if video["status"] == "completed":
            return


class Generate:
    DESCRIPTION = "Makes a video on a vcore server. Without sound, the output `audio` is empty."
    CATEGORY, FUNCTION = "vcore", "generate"
    RETURN_TYPES = ("VIDEO", "IMAGE", "AUDIO", "FLOAT")
    RETURN_NAMES = ("video", "images", "audio", "fps")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "prompt": ("STRING", {"multiline": True, "default": "a red ball bouncing in the snow"}),
            "seed": ("INT", {"default": 0, "min": 0, "max": 2**64 - 1, "control_after_generate": True}),
            "width": _number("INT", 8192, 16),
            "height": _number("INT", 8192, 16),
            "seconds": _number("FLOAT", 3600, 0.1),
            "steps": _number("INT", 1000),
            "model": ("STRING", {"default": "", "tooltip": "Blank for the server's first"}),
            "server": ("STRING", {"default": "", "tooltip": "Blank for VCORE_URL, or else http://127.0.0.1:8000"}),
        }
        optional = {"image": ("IMAGE",), "last_image": ("IMAGE",), "extend": ("VIDEO",), "more": _MORE}
        return {"required": required, "optional": optional}

    def generate(
        self,
        prompt: str,
        seed: int,
        steps: int,
        server: str,
        image: Any = None,
        last_image: Any = None,
        extend: Any = None,
        more: Fields = (),
        **chosen: Any,
    ) -> tuple[Any, ...]:
        from comfy_api.latest import InputImpl

        own = {name: value for name, value in {**chosen, "num_inference_steps": steps}.items() if value}
        fields = [("prompt", prompt), ("seed", seed), *own.items(), *more]
        for name, batch in {"image": image, "last_image": last_image}.items():
            fields += [] if batch is None else [(name, url) for url in image_urls(batch)]
        fields += [] if extend is None else [("extend", video_url(extend))]
        lists = {name: [value for other, value in fields if other == name] for name, _ in fields}
        client = Client(server)
        id = client.json("videos", "POST", {name: x[0] if len(x) == 1 else x for name, x in lists.items()})["id"]
        try:
            _wait(client, id)
        except BaseException as error:
            if not isinstance(error, ServerError):  # Interrupted.
                with suppress(ServerError):
                    client.read(f"videos/{id}", "DELETE")
            raise
        video = InputImpl.VideoFromFile(io.BytesIO(client.read(f"videos/{id}/content")))
        parts = video.get_components()
        return video, parts.images, parts.audio, float(parts.frame_rate)


class Setting:
    DESCRIPTION = "One more setting, such as negative_prompt, guidance_scale or lora. Lists are written as JSON."
    CATEGORY, FUNCTION = "vcore", "add"
    RETURN_TYPES, RETURN_NAMES = (_MORE[0],), ("more",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {"name": ("STRING", {"default": "negative_prompt"}), "value": ("STRING", {"multiline": True})}
        return {"required": required, "optional": {"more": _MORE}}

    def add(self, name: str, value: str, more: Fields = ()) -> tuple[Fields]:
        return ((*more, (name.strip(), value)),)


class Input:
    DESCRIPTION = "One more input, such as video or references. One that takes several files gets all, in order."
    CATEGORY, FUNCTION = "vcore", "add"
    RETURN_TYPES, RETURN_NAMES = (_MORE[0],), ("more",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        optional = {"image": ("IMAGE",), "video": ("VIDEO",), "audio": ("AUDIO",), "more": _MORE}
        return {"required": {"name": ("STRING", {"default": "video"})}, "optional": optional}

    def add(
        self, name: str, image: Any = None, video: Any = None, audio: Any = None, more: Fields = ()
    ) -> tuple[Fields]:
        urls = [] if image is None else image_urls(image)
        urls += [] if video is None else [video_url(video)]
        urls += [] if audio is None else audio_urls(audio)
        if not urls:
            raise ValueError(f"vcore: connect an image, a video or a sound to the input {name}")
        return ((*more, *((name.strip(), url) for url in urls)),)
