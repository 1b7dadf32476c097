"""What can be asked of a causal stream while it runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from vcore.errors import VcoreError
from vcore.live import Live
from vcore.options import Options
from vcore.request import Request
from vcore.stage import Field, Run, Stage, State
from vcore_wan.causal.attention import CausalOptions
from vcore_wan.conditioning import TEXT_PARTS, encode_prompts
from vcore_wan.spec import Spec

SENT: Field[Iterator[Mapping[str, Any]]] = Field("sent", streamed=True)
"""For each block, what has been sent since the last. A prompt has been encoded."""


class Blockwise(Live):
    """A block is `stride` frames for each of its latent frames."""

    def __init__(self, blocks: CausalOptions, stride: int) -> None:
        self.blocks, self.stride = blocks, stride

    def endless(self, request: Request) -> Request:
        if not self.blocks.window:
            raise VcoreError(
                "an endless stream needs the attention's option `window`, or its cache would grow for ever"
            )
        if given := [name for name in ("latents", "video", "extend", "then") if getattr(request, name) is not None]:
            raise VcoreError(f"an endless stream has no length, so leave out {given[0]}")
        # The cache and the estimate of memory are those of a clip that fills the window.
        return request.model_copy(update={"num_frames": self.stride * self.blocks.window + 1})


class _NewPrompt(Options):
    prompt: str = pydantic.Field(max_length=100_000)


class WanLive(Blockwise):
    def __init__(self, spec: Spec) -> None:
        assert spec.blocks
        super().__init__(spec.blocks, spec.vae.time_stride)

    def parse(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return dict(_NewPrompt.parse(inputs, "send"))


class ReceivePrompts(Stage):
    """It takes the text encoder only once a prompt has come, so that other streams need no room for it."""

    name = "steer"
    provides, uses = (SENT,), TEXT_PARTS

    def run(self, state: State, run: Run) -> None:
        def encoded() -> Mapping[str, Any]:
            return {name: encode_prompts({name: text}, run)[0] for name, text in run.received().items()}

        state[SENT] = iter(encoded, None)
