"""LTX-2's guidance: each stream is pushed away from up to three worse predictions at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from vcore.errors import Problem
from vcore.latents import VIDEO
from vcore.sampling import NEGATIVE, POSITIVE, Branch, Guidance, Step
from vcore_ltx2.spec import AUDIO, LTX2Request

SETTINGS = (
    "stg_scale",
    "modality_scale",
    "guidance_rescale",
    "audio_guidance_scale",
    "audio_stg_scale",
    "audio_modality_scale",
    "audio_guidance_rescale",
    "spatio_temporal_guidance_blocks",
)
"""Those of a request that only this guidance reads."""


@dataclass(frozen=True)
class Weakened(Branch):
    """In the `perturbed` blocks each token attends to itself alone. If `isolated`, video and sound do not meet."""

    perturbed: frozenset[int] = frozenset()
    isolated: bool = False


class Multimodal(Guidance):
    request: LTX2Request

    def check(self) -> Iterator[Problem]:
        if not isinstance(self.request, LTX2Request):
            yield Problem("guidance", "another, since this one is for LTX-2 alone", "ltx2")
            return
        blocks, count = self.request.spatio_temporal_guidance_blocks, self.model.geometry(self.request).layers
        if (self.request.stg_scale or self.request.audio_stg_scale) and not blocks:
            yield Problem("spatio_temporal_guidance_blocks", "the blocks that STG is to perturb", "none")
        if blocks and max(blocks) >= count:
            yield Problem("spatio_temporal_guidance_blocks", f"numbers below {count}", str(max(blocks)))

    def _setting(self, name: str, stream: str, otherwise: float) -> float:
        own = getattr(self.request, f"audio_{name}") if stream == AUDIO else None
        return next(value for value in (own, getattr(self.request, name), otherwise) if value is not None)

    def _pushes(self, step: Step, stream: str) -> dict[Branch, float]:
        """How far a stream moves away from each branch."""
        cfg = (self.request.audio_guidance_scale if stream == AUDIO else None) or step.scale
        blocks = frozenset(self.request.spatio_temporal_guidance_blocks or ())
        return {
            NEGATIVE: cfg - 1,
            Weakened(perturbed=blocks): self._setting("stg_scale", stream, 0),
            Weakened(isolated=True): self._setting("modality_scale", stream, 1) - 1,
        }

    def branches(self, step: Step) -> Sequence[Branch]:
        video, audio = self._pushes(step, VIDEO), self._pushes(step, AUDIO)
        return [POSITIVE, *(branch for branch in video if video[branch] or audio[branch])]

    def combine(self, predictions: Sequence[Tensor], x: Tensor, step: Step) -> Tensor:
        (plain, *worse), pushes = predictions, self._pushes(step, step.stream)
        guided = plain
        for branch, prediction in zip(self.branches(step)[1:], worse, strict=True):
            guided = guided + pushes[branch] * (plain - prediction)
        if not (rescale := self._setting("guidance_rescale", step.stream, 0)) or not step.sigma:
            return guided
        # Guidance inflates the spread of the clean estimate, and this takes a share of that back.
        clean = x - step.sigma * guided
        factor = 1 + rescale * ((x - step.sigma * plain).std() / clean.std() - 1)
        return guided + (1 - factor) / step.sigma * clean
