"""The stages that turn the prompt, key frames and references into what the DiT reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from vcore.sampling import TEXT, Prompts, draw_noise
from vcore.stage import Field, Run, Stage, State
from vcore_minimax import encoders, inputs
from vcore_minimax.dit import patches
from vcore_minimax.layout import Condition
from vcore_minimax.modulation import GIVEN_TIME
from vcore_minimax.spec import CLIP_FRAMES, FPS, LAST_FRAMES, MiniMaxRequest, spec_of
from vcore_minimax.vae import audio, encoder

INPUTS: Field[Sequence[inputs.Input]] = Field("inputs")
CONDITIONS: Field[Sequence[Condition]] = Field("conditions")


def _shown(given: Sequence[inputs.Input], processor: encoders.Processor) -> Iterator[str | encoders.Sight]:
    """What comes before the prompt. The labels are those of diffusers' pipeline."""
    counts: Counter[str] = Counter()

    def label(kind: str) -> str:
        counts[kind] += 1
        return f"<{kind} {counts[kind]}>: "

    for item in given:
        if item.sound:
            yield label("Audio")
        if item.frames is not None and len(item.frames) == 1:
            yield from (label("Picture"), processor.picture(item.frames[0]))
        elif item.frames is not None:
            yield label("Video")
            # The encoder sees two frames a second, as a pair under their mean time.
            moments = list(range(0, len(item.frames), FPS // 2))
            moments += moments[-1:] * (len(moments) % 2)
            sights = processor.clip([item.frames[moment] for moment in moments])
            for first, second, sight in zip(moments[::2], moments[1::2], sights, strict=True):
                yield from (f"<{(first + second) / 2 / FPS:.1f} seconds>", sight)


class EncodePrompts(Stage):
    name = "text"
    provides = (TEXT, INPUTS)
    uses = ("tokenizer", "processor", "text_encoder")

    def run(self, state: State, run: Run) -> None:
        request = cast(MiniMaxRequest, run.request)
        state[INPUTS] = inputs.prepare(request, spec_of(run.model).side)
        shown = list(_shown(state[INPUTS], run.part("processor")))
        texts = [request.prompt, *([request.negative_prompt] if run.component("guidance").reads_negative else [])]
        tools = run.part("tokenizer"), run.part("text_encoder"), run.runtime.device
        state[TEXT] = Prompts(*(encoders.encode([*shown, text], *tools) for text in texts))


class EncodeConditions(Stage):
    """Their noise is drawn before the video's, as in diffusers."""

    name = "conditions"
    needs = (INPUTS,)
    provides = (CONDITIONS,)

    def __init__(self, with_sound: bool) -> None:
        super().__init__()
        self.uses = ("encoder", "audio_encoder") if with_sound else ("encoder",)

    def _condition(self, item: inputs.Input, run: Run) -> Condition:
        video = sound = None
        if (frames := item.frames) is not None:
            whole_clips = len(frames) - (len(frames) - LAST_FRAMES) % CLIP_FRAMES if len(frames) > 1 else 1
            latents = encoder.encode(run.part("encoder"), frames[:whole_clips], run.runtime)
            video = patches(torch.lerp(draw_noise(latents.shape, run), latents, GIVEN_TIME))
        if item.sound:
            seconds = run.request.num_frames / FPS
            sound = audio.encode(run.part("audio_encoder"), item.sound, seconds, run.runtime.device)
        return Condition(video, sound, item.anchor)

    def run(self, state: State, run: Run) -> None:
        state[CONDITIONS] = [self._condition(item, run) for item in state[INPUTS]]
