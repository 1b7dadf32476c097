"""One video's settings, after all defaults have been applied."""

from typing import Annotated, Any, ClassVar

import pydantic
import torch
from PIL import Image
from pydantic import Field

from vcore.options import Options

__all__ = ["Request"]


def _whole_text(text: Any) -> Any:
    if isinstance(text, str) and any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("holds bytes that are not valid text")
    return text


_Text = Annotated[str, Field(max_length=100_000), pydantic.BeforeValidator(_whole_text)]


class Request(Options):
    """A model that takes further settings subclasses this."""

    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    cfg_setting: ClassVar[str] = "guidance_scale"
    """The setting that turns classifier-free guidance on, for messages."""

    prompt: _Text
    negative_prompt: _Text = ""
    height: int = Field(gt=0)
    width: int = Field(gt=0)
    num_frames: int = Field(gt=0)
    fps: float = Field(ge=0.1, le=240)
    num_inference_steps: int = Field(gt=0, le=1000)
    guidance_scale: float = Field(1.0, ge=0)
    flow_shift: float | None = Field(None, gt=0)
    seed: int = Field(ge=0, lt=2**64)
    image: Image.Image | None = Field(None, exclude=True)
    latents: torch.Tensor | None = Field(None, exclude=True)

    @property
    def guided(self) -> bool:
        """Whether any step needs the negative prompt. As in diffusers, a scale of 1 or less means no guidance."""
        return self.guidance_scale > 1
