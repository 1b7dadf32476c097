"""The guidance interface, which is classifier-free guidance unless a subclass says otherwise."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from vcore.errors import Problem
from vcore.sampling.sampler import PerRequest
from vcore.stage import Run


@dataclass(frozen=True)
class Branch:
    """One pass of the network. Equal branches share their state, such as a step cache's, from step to step.

    With `mix`, cross-attention reads both prompts and gives this function of the two [batch, tokens, width] results.
    """

    negative: bool = False
    skipped_layers: frozenset[int] = frozenset()
    mix: Callable[[Tensor, Tensor], Tensor] | None = None


POSITIVE, NEGATIVE = Branch(), Branch(negative=True)


@dataclass(frozen=True)
class Step:
    """`number` counts from 0. `scale` is the request's guidance at this step, where 1 means none."""

    number: int
    total: int
    sigma: float
    scale: float
    stream: str = "video"


class Guidance(PerRequest):
    @property
    def reads_negative(self) -> bool:
        """Whether any branch needs the negative prompt."""
        return self.request.guided

    def check(self) -> Iterable[Problem]:
        """A method that works without classifier-free guidance overrides this."""
        if not self.request.guided and type(self) is not Guidance:
            yield Problem(self.request.cfg_setting, "more than 1, or this guidance would do nothing", "no more")

    def branches(self, step: Step) -> Sequence[Branch]:
        """The passes of a step. This is also asked ahead of time, so it must change nothing."""
        return [POSITIVE] if step.scale == 1 else [POSITIVE, NEGATIVE]

    def combine(self, predictions: Sequence[Tensor], x: Tensor, step: Step) -> Tensor:
        """One stream's velocity from each branch's, in float32. A step with only `POSITIVE` does not come here."""
        return guide(predictions[0], predictions[1], step.scale)


def guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance, in float32: it multiplies a small difference."""
    return negative.float() + scale * (positive.float() - negative.float())


def guided(run: Run, predict: Callable[[bool], Tensor], scale: float) -> Tensor:
    """The same from `predict(negative)`, for a stage with a loop of its own. Spare ranks take a branch each."""
    positive, negative = run.ranks.branches.map(predict, (False, True))
    return guide(positive, negative, scale)
