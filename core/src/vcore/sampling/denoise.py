"""The one denoising stage, and the denoiser that a family gives it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from vcore.attention import Attention, Geometry
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream, Latents, Sigmas, shift_sigma
from vcore.model import Model
from vcore.parallel.tensor import AcrossHeads
from vcore.request import Request
from vcore.sampling.guidance import POSITIVE, Branch, Guidance, Step
from vcore.sampling.noise import draw_noise
from vcore.sampling.sampler import Sampler
from vcore.sampling.text import TEXT
from vcore.stage import LATENTS, NOISE, Field, Run, Stage, State


def latents_field(stream: str) -> Field[Tensor]:
    """Where `Denoise` leaves a stream other than the video, such as "audio"."""
    return Field(f"{stream} latents")


class Denoiser(ABC):
    """A family's network and conditioning, for one request. It reads its stage's needs from the state."""

    mixes_prompts: ClassVar[bool] = False
    """Whether its cross-attention obeys `Branch.mix`."""
    rounds = 1
    """How often `chunks` samples."""
    branches: Sequence[Branch]
    """From `chunks` on, those that this rank will be asked for."""

    def __init__(self, state: State, run: Run) -> None:
        self.state, self.run = state, run
        self.handles: dict[tuple[int, Branch], Attention] = {}

    @abstractmethod
    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        """The velocity, noise minus clean, of each stream."""

    def attention(
        self, branch: Branch, step: int, sigma: float, geometry: Geometry | None = None, expert: int = 0
    ) -> Attention:
        """The handle to give the DiT. A branch and expert keep theirs, and its geometry, from step to step."""
        if (expert, branch) not in self.handles:
            fresh = self.run.attention(geometry or self.run.model.geometry(self.run.request), branch.negative)
            own = {"expert": expert, "skipped_layers": branch.skipped_layers, "mix": branch.mix}
            self.handles[expert, branch] = dataclasses.replace(fresh, **own)  # type: ignore[arg-type]
        handle = self.handles[expert, branch]
        handle.step, handle.sigma = step, sigma
        return handle

    def text(self, negative: bool) -> Any:
        """The encoded prompt, or the negative one."""
        prompts = self.state[TEXT]
        if negative and prompts.negative is None:
            raise VcoreError("this guidance reads the negative prompt, so its `reads_negative` must be true")
        return prompts.negative if negative else prompts.positive

    def noise(self, shape: Sequence[int]) -> Tensor:
        """For samplers that add noise, and for the streams beside the video."""
        return draw_noise(shape, self.run)

    def conditioned(self, x: Latents) -> Latents:
        """The latents with whatever was given, such as a first frame, in its place."""
        return x

    def chunks(self, noise: Latents, sample: Callable[[Latents], Latents]) -> Iterator[Latents]:
        """The clean video in chunks of time, with any other stream whole in the last. `sample` takes all the steps."""
        yield sample(noise)


def schedule(sampler: Sampler, request: Request, model: Model) -> list[Sigmas]:
    """The request's `sigmas` are the video's. Other streams follow them under their own shifts."""
    shifts = ByStream(model.flow_shifts(request))
    levels = shifts.map(lambda shift: sampler.schedule(request.num_inference_steps, shift))
    if request.sigmas:
        given = [*request.sigmas, 0]
        levels = shifts.map(lambda shift: [shift_sigma(x, shift / shifts[VIDEO]) for x in given])
    return [ByStream(zip(levels, row, strict=True)) for row in zip(*levels.values(), strict=True)]


def _step(request: Request, number: int, sigma: float) -> Step:
    return Step(number, request.num_inference_steps, sigma, request.cfg_scale(number, sigma))


def all_branches(guidance: Guidance, sigmas: Sequence[Sigmas], first: int = 0) -> list[Branch]:
    steps = (_step(guidance.request, number, level[VIDEO]) for number, level in enumerate(sigmas[:-1], first))
    return list(dict.fromkeys(branch for step in steps for branch in guidance.branches(step)))


class _Sampling:
    """One run of the stage. Steps keep their numbers in the whole schedule, where `sigmas` start at `first`."""

    def __init__(self, denoiser: Denoiser, sampler: Sampler, sigmas: Sequence[Sigmas], first: int, run: Run) -> None:
        self._denoiser, self._sampler, self._sigmas, self._run, self._done = denoiser, sampler, sigmas, run, 0
        self._guidance, self._ranks, self._first = run.component("guidance"), run.ranks.branches, first
        self._clean: Callable[[], Tensor] | None = None
        # A branch keeps its place in this list, and so its rank, where its state is.
        self._branches = all_branches(self._guidance, sigmas, first)
        denoiser.branches = list(map(self._on_rank, self._branches[self._ranks.rank :: self._ranks.size]))
        sampler.generator = run.generator

    def _on_rank(self, branch: Branch) -> Branch:
        if branch.mix is None or self._run.ranks.tp_size == 1:
            return branch
        return dataclasses.replace(branch, mix=AcrossHeads(branch.mix, self._run.ranks.tensor))

    def _predictions(self, x: Latents, sigmas: Sigmas, step: Step, branches: Sequence[Branch]) -> list[Latents]:
        def predict(branch: Branch) -> Latents:
            return ByStream(self._denoiser(x, sigmas, step.number, self._on_rank(branch))).map(Tensor.float)

        def flat(branch: Branch) -> Tensor:
            parts = predict(branch) if branch in branches else x.map(lambda own: own.new_empty(0))
            return torch.cat([parts[name].flatten() for name in x])

        if self._ranks.size == 1:
            return list(map(predict, branches))
        self._branches += [branch for branch in branches if branch not in self._branches]
        found = dict(zip(self._branches, self._ranks.map(flat, self._branches), strict=True))
        runs = (found[branch].split([own.numel() for own in x.values()]) for branch in branches)
        return [ByStream(zip(x, parts, strict=True)).map(Tensor.view_as, x) for parts in runs]

    def _velocity(self, x: Latents, sigmas: Sigmas, number: int) -> Latents:
        step = _step(self._run.request, self._first + number, sigmas[VIDEO])
        predictions = self._predictions(x, sigmas, step, branches := list(self._guidance.branches(step)))
        velocity = predictions[0]
        if branches != [POSITIVE]:
            steps = {name: dataclasses.replace(step, sigma=sigmas[name], stream=name) for name in x}
            velocity = ByStream({n: self._guidance.combine([p[n] for p in predictions], x[n], steps[n]) for n in x})
        # It must not refer to `self`: a cycle would keep the denoiser's caches on the device after the last step.
        conditioned = self._denoiser.conditioned
        self._clean = lambda: conditioned(x - sigmas * velocity)[VIDEO]
        return velocity

    def __call__(self, noise: Latents) -> Latents:
        def draw() -> Latents:
            return noise.map(lambda like: self._denoiser.noise(like.shape))

        # Each chunk starts with fresh guidance. The object stays, since a branch may hold one of its methods.
        self._guidance.__dict__ = vars(self._run.component("guidance"))
        total = (len(self._sigmas) - 1) * self._denoiser.rounds
        for x in self._sampler.steps(noise, self._sigmas, self._velocity, draw):
            self._done += 1
            self._run.step(self._done, total, "latents", x[VIDEO], self._clean)
        return self._denoiser.conditioned(x).map(Tensor.contiguous)


class Denoise(Stage):
    """Runs the request's sampler and guidance on a denoiser, which takes the parts in `uses`.

    `streams` names those beside the video. To refine, add a subclass that overrides `start` and `sigmas`.
    """

    name = "denoise"
    samples = True

    def __init__(
        self,
        denoiser: type[Denoiser],
        needs: Sequence[Field[Any]] = (NOISE, TEXT),
        uses: Sequence[str] = ("dit",),
        streams: Sequence[str] = (),
        overlaps: bool = False,
    ) -> None:
        super().__init__()
        self.denoiser, self.needs, self.uses, self.streams, self.overlaps = denoiser, needs, uses, streams, overlaps
        self.provides = (LATENTS, *map(latents_field, streams))

    def start(self, state: State, denoiser: Denoiser) -> Latents:
        """The latents before the first step."""
        shapes = denoiser.run.model.latent_shapes(denoiser.run.request)
        return ByStream({VIDEO: state[NOISE], **{name: denoiser.noise(shapes[name]) for name in self.streams}})

    def sigmas(self, sampler: Sampler) -> Sequence[Sigmas]:
        return schedule(sampler, sampler.request, sampler.model)

    def _first_step(self, request: Request) -> int:
        return 0 if LATENTS in self.needs else request.first_step

    def remaining(self, sampler: Sampler) -> Sequence[Sigmas]:
        """Those of `sigmas` that `strength` leaves. A stream that has no source still starts from pure noise."""
        levels = self.sigmas(sampler)[self._first_step(sampler.request) :]
        if not self._first_step(sampler.request):
            return levels
        return [level / {**levels[0], VIDEO: 1} for level in levels]

    def run(self, state: State, run: Run) -> None:
        denoiser, sampler = self.denoiser(state, run), run.component("sampler")
        start = self.start(state, denoiser)
        sampling = _Sampling(denoiser, sampler, self.remaining(sampler), self._first_step(run.request), run)
        chunks = denoiser.chunks(start, sampling)
        if self.overlaps and not self.streams:
            state[LATENTS] = (chunk[VIDEO] for chunk in chunks)
            return
        finished = list(chunks)
        state[LATENTS] = iter([chunk[VIDEO] for chunk in finished])
        for name in self.streams:
            state[latents_field(name)] = finished[-1][name]
