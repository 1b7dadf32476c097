"""Guidance methods beyond the classifier-free one."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from vcore.errors import Problem
from vcore.options import Options
from vcore.request import listed
from vcore.sampling.guidance import NEGATIVE, POSITIVE, Branch, Guidance, Step, guide


def _along(x: Tensor, direction: Tensor) -> Tensor:
    return direction * (x * direction).sum() / (direction.square().sum() + 1e-8)


class ZeroStarOptions(Options):
    zero_init_steps: NonNegativeInt = 1


class CFGZeroStar(Guidance):
    """arXiv 2503.18886: the negative prediction is scaled to fit the prompt's, and the first steps do not move."""

    options_type = ZeroStarOptions
    options: ZeroStarOptions

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        if (count := self.options.zero_init_steps) >= self.request.num_inference_steps:
            yield Problem("guidance.zero_init_steps", "fewer than the steps", str(count))

    def branches(self, step: Step) -> Sequence[Branch]:
        return [POSITIVE, NEGATIVE] if step.number < self.options.zero_init_steps else super().branches(step)

    def combine(self, predictions: Sequence[Tensor], x: Tensor, step: Step) -> Tensor:
        if step.number < self.options.zero_init_steps:
            return torch.zeros_like(x)
        return guide(predictions[0], _along(predictions[0], predictions[1]), step.scale)


class APGOptions(Options):
    eta: float = 0.0
    norm_threshold: PositiveFloat | None = None
    momentum: float = Field(0.0, gt=-1, lt=1)


class APG(Guidance):
    """arXiv 2410.02416: of the push on the clean estimate, only `eta` of the part along that estimate is kept."""

    options_type = APGOptions
    options: APGOptions

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self._pushes: dict[str, Tensor] = {}

    def combine(self, predictions: Sequence[Tensor], x: Tensor, step: Step) -> Tensor:
        (positive, negative), options = predictions, self.options
        if not step.sigma:
            return positive
        push = step.sigma * (negative - positive) + options.momentum * self._pushes.get(step.stream, 0)
        self._pushes[step.stream] = push
        if options.norm_threshold:
            push = push * (options.norm_threshold / push.norm()).clamp_max(1)
        push = push - (1 - options.eta) * _along(push, x - step.sigma * positive)
        return positive - (step.scale - 1) / step.sigma * push


class SkipLayerOptions(Options):
    """By default the layer a third of the way through is skipped. `start` and `stop` are shares of the steps."""

    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1), BeforeValidator(listed)] | None = None
    scale: PositiveFloat = 2.8
    start: float = Field(0.0, ge=0, le=1)
    stop: float = Field(0.2, ge=0, le=1)


class SkipLayer(Guidance):
    """arXiv 2411.18664: a further push away from what the network predicts without some layers."""

    options_type = SkipLayerOptions
    options: SkipLayerOptions

    def _steps(self) -> list[int]:
        taken = range(self.request.first_step, steps := self.request.num_inference_steps)
        return [number for number in taken if self.options.start <= number / steps < self.options.stop]

    def check(self) -> Iterator[Problem]:
        if (last := max(self.options.layers or [0])) >= (count := self.model.geometry(self.request).layers):
            yield Problem("guidance.layers", f"numbers below {count}", str(last))
        if not self._steps():
            left = ", among those that strength leaves" if self.request.first_step else ""
            yield Problem("guidance.stop", f"a step between `start` and it{left}", "none")

    def branches(self, step: Step) -> Sequence[Branch]:
        skipping = Branch(
            skipped_layers=frozenset(self.options.layers or [self.model.geometry(self.request).layers // 3])
        )
        return [*super().branches(step), *([skipping] if step.number in self._steps() else [])]

    def combine(self, predictions: Sequence[Tensor], x: Tensor, step: Step) -> Tensor:
        usual = predictions[0] if step.scale == 1 else super().combine(predictions, x, step)
        return (
            usual + self.options.scale * (predictions[0] - predictions[-1]) if step.number in self._steps() else usual
        )


class NAGOptions(Options):
    scale: float = Field(11.0, gt=1)
    tau: PositiveFloat = 2.5
    alpha: float = Field(0.25, gt=0, le=1)


class NAG(Guidance):
    """Normalized Attention Guidance (arXiv 2505.21179): a negative prompt inside cross-attention, in one pass."""

    options_type = NAGOptions
    options: NAGOptions
    reads_negative = True

    def check(self) -> Iterator[Problem]:
        if not self.request.negative_prompt:
            yield Problem("negative_prompt", "something for NAG to steer away from", "none")

    def _mix(self, positive: Tensor, negative: Tensor) -> Tensor:
        plain, pushed = positive.float(), guide(positive, negative, self.options.scale)
        size, limit = (x.abs().sum(-1, keepdim=True) for x in (pushed, self.options.tau * plain))
        return plain.lerp(pushed * (limit / size.clamp_min(1e-12)).clamp_max(1), self.options.alpha).to(positive.dtype)

    def branches(self, step: Step) -> Sequence[Branch]:
        return [Branch(mix=self._mix), *super().branches(step)[1:]]

    def combine(self, predictions: Sequence[Tensor], x: Tensor, step: Step) -> Tensor:
        return predictions[0] if step.scale == 1 else super().combine(predictions, x, step)
