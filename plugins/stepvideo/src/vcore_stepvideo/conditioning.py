"""The stage that encodes the prompts."""

from dataclasses import dataclass
from typing import cast

from vcore.stage import Field, Run, Stage, State
from vcore_stepvideo.encoders import Text, encode_texts
from vcore_stepvideo.request import StepVideoRequest


@dataclass(frozen=True)
class Prompts:
    """There is no negative without guidance."""

    positive: Text
    negative: Text | None = None


TEXT: Field[Prompts] = Field("text")


class EncodeText(Stage):
    name = "text"
    provides = (TEXT,)
    uses = ("tokenizer", "text_encoder", "clip_tokenizer", "clip_encoder")

    def run(self, state: State, run: Run) -> None:
        request = cast(StepVideoRequest, run.request)
        texts = [(request.prompt, request.positive_magic), *([(request.negative_prompt, "")] if request.guided else [])]
        tools = [run.part(name) for name in EncodeText.uses]
        state[TEXT] = Prompts(*encode_texts(texts, *tools))
