"""Distribution matching distillation (DMD2, arXiv 2405.14867), without its GAN term.

A critic learns the score of the student's samples. The student moves them along the teacher's score minus the critic's.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, NamedTuple, Self

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.few_steps import Timesteps
from vcore.latents import VIDEO, ByStream, Latents, shift_sigma
from vcore.sampling import guide
from vcore.training import Batch, Loss, Network, Role, Task, TrainingMethod, noise_level
from vcore_distill.student import StudentOptions, predict_clean, timesteps_of

LEVELS = 1000
Ratio = Annotated[float, pydantic.Field(ge=0, le=1)]


class MatchingOptions(StudentOptions):
    """`guidance_scale` and `negative_prompt` default to the teacher's.

    Scores are taken at levels that are moved by `score_shift`, which is `shift` by default. Those from the `table` of
    a thousand are clamped to the ratios, and `continuous` ones are spread between them.
    """

    timesteps: Timesteps = (1000, 757, 522)
    guidance_scale: float | None = pydantic.Field(None, ge=1)
    negative_prompt: str | None = None
    score_shift: pydantic.PositiveFloat | None = None
    score_levels: Literal["table", "continuous"] = "table"
    min_ratio: Ratio = 0.02
    max_ratio: Ratio = 0.98
    critic_loss: Literal["velocity", "x0"] = "velocity"
    student_interval: pydantic.PositiveInt = 5

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_ratio >= self.max_ratio:
            raise ValueError("min_ratio must be below max_ratio")
        return self


class Span(NamedTuple):
    """Draws from `start` up to `end`, on the way from 0 to 1, give levels that this teacher and critic score."""

    teacher: str
    critic: str
    start: float
    end: float


class Matching(TrainingMethod):
    """Ranks must call the same networks, so a step draws one pair of experts to score its whole batch."""

    options: MatchingOptions
    needs_clips, takes_streams, takes_experts = False, True, True
    few_steps: list[float]

    def prepare(self, task: Task) -> None:
        options, defaults = self.options, task.defaults
        self._task, self._steps = task, options.steps_for(task)
        self.few_steps, self._shift = timesteps_of(self._steps), options.score_shift or options.shift_for(task)
        self._spans = list(self._scored_spans())
        self._guidance = {
            name: options.guidance_scale or defaults.cfg_scale(0, (least + most) / 2000)
            for name, (least, most) in task.networks_of("teacher").items()
        }
        if max(self._guidance.values()) > 1:
            self.negative_prompt = (
                defaults.negative_prompt if options.negative_prompt is None else options.negative_prompt
            )
        elif options.negative_prompt:
            raise VcoreError("negative_prompt has no effect unless guidance_scale is above 1")

    def roles(self) -> Mapping[str, Role]:
        return {
            "student": Role(exported=True),
            "teacher": Role(False, attention="dense"),
            "critic": Role(attention="dense"),
        }

    @abstractmethod
    def sample(self, networks: Mapping[str, Network], batch: Batch) -> tuple[str, Latents]:
        """The student's clean latents from one of its steps, after its network's name. Only that step has gradients."""

    def _timesteps(self, drawn: Tensor) -> ByStream[Tensor]:
        """To score at, from draws between 0 and 1."""
        least, most = self.options.min_ratio, self.options.max_ratio
        if self.options.score_levels == "continuous":
            return most * self._task.by_stream(1000 * shift_sigma((least + drawn * (most - least)) / most, self._shift))
        level = shift_sigma((LEVELS * drawn).floor() / LEVELS, self._shift)
        return self._task.by_stream(1000 * level.clamp(least, most))

    def _scored_spans(self) -> Iterator[Span]:
        def experts(timestep: float) -> tuple[str, ...]:
            roles = (self._task.networks_of(role).items() for role in ("teacher", "critic"))
            return tuple(next(name for name, (least, _) in own if timestep >= least) for own in roles)

        start, table = 0, self._timesteps((torch.arange(LEVELS, dtype=torch.float64) + 0.5) / LEVELS)[VIDEO].tolist()
        for (teacher, critic), run in itertools.groupby(table, experts):
            end = start + len(list(run))
            yield Span(teacher, critic, start / LEVELS, end / LEVELS)
            start = end

    def _noised(
        self, clean: Latents, batch: Batch, start: float, end: float
    ) -> tuple[ByStream[Tensor], Latents, Latents]:
        """A timestep for each sample, its noise, and the noisy sample."""
        timesteps = self._timesteps(start + (end - start) * batch.uniform())
        timesteps, noise = timesteps.map(lambda x: x.float().to(batch.device, non_blocking=True)), batch.noises()
        return timesteps, noise, clean.map(Tensor.lerp, noise, timesteps.map(noise_level, clean))

    def _student_loss(self, networks: Mapping[str, Network], batch: Batch) -> Loss:
        student, sample = self.sample(networks, batch)
        drawn = torch.rand((), generator=batch.shared) if len(self._spans) > 1 else 0
        span = next(span for span in self._spans if drawn < span.end)
        with torch.no_grad():
            timesteps, _, noisy = self._noised(sample, batch, span.start, span.end)
            teacher, critic = networks[span.teacher], networks[span.critic]
            fake, real = (predict_clean(x, noisy, timesteps, batch.condition) for x in (critic, teacher))
            if (scale := self._guidance[span.teacher]) > 1:
                real = real.map(guide, predict_clean(teacher, noisy, timesteps, batch.negative), scale)
        previews = {"sample": sample[VIDEO], "teacher": real[VIDEO], "critic": fake[VIDEO]}
        return Loss.summed(student, sample.map(_matching_loss, fake, real), previews)

    def _critic_losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        with torch.no_grad():
            _, sample = self.sample(networks, batch)
        for critic, group in itertools.groupby(self._spans, lambda span: span.critic):
            spans = list(group)
            timesteps, noise, noisy = self._noised(sample, batch, spans[0].start, spans[-1].end)
            error = networks[critic](noisy, timesteps, batch.condition) - (noise - sample)
            error = error * timesteps.map(noise_level, error) if self.options.critic_loss == "x0" else error
            yield Loss.summed(critic, error.map(lambda x: x.square().mean()), {"sample": sample[VIDEO]})

    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        if batch.step % self.options.student_interval == 0:
            yield self._student_loss(networks, batch)
        yield from self._critic_losses(networks, batch)


def _matching_loss(sample: Tensor, fake: Tensor, real: Tensor) -> Tensor:
    """Of one stream. Its gradient is the difference of the scores, normalised for each sample."""
    scale = (sample.detach() - real).abs().mean(tuple(range(1, sample.ndim)), keepdim=True)
    # A sample that the teacher leaves as it is has no gradient. Any other NaN must stop the run.
    gradient = torch.where(scale == 0, 0, (fake - real) / scale)
    return (sample - sample.detach() + gradient).square().mean() / 2
