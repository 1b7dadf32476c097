"""A teacher's way from noise to a clip, in Euler steps, for a student to learn shortcuts from."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vcore import Pipeline
from vcore.attention import Attention, Case, Plan
from vcore.errors import VcoreError
from vcore.few_steps import StepsOptions
from vcore.latents import shift_sigma
from vcore.sampling import guide
from vcore.trainable import STATE_TIMESTEPS, STATES, Encoders, Row, Trainable
from vcore_train.data.dataset import MAX_ROW_BYTES

FLAGS = ("timesteps", "steps", "guidance_scale", "flow_shift", "negative_prompt", "seed")
STEPS, TIMESTEPS, MAX_SEED = 48, "1000,750,500,250", 2**62
# A small model needs many prompts at once to keep a GPU busy.
_TOKENS_A_BATCH, _MOST_IN_A_BATCH = 32768, 32


class Teacher:
    """`timesteps` are those at which a state is kept, with the final 0. Making one loads no weights."""

    def __init__(self, pipe: Pipeline, trainable: Trainable, given: Mapping[str, Any]) -> None:
        self._pipe, self._trainable, usual = pipe, trainable, pipe.defaults()
        if trainable.stream_columns or getattr(usual, "timesteps", None):
            raise VcoreError(
                f"trajectories need a teacher of video alone that is not distilled, unlike {pipe.checkpoint.name}"
            )
        if (given["seed"] or 0) > MAX_SEED:
            raise VcoreError(f"--seed must be at most {MAX_SEED}")
        settings = {name: given[name] for name in ("height", "width", "num_frames", "flow_shift", "negative_prompt")}
        settings |= {usual.cfg_setting: given["guidance_scale"], "seed": given["seed"] or 0}
        settings["num_inference_steps"] = STEPS if given["steps"] is None else given["steps"]
        # A model that needs an image takes each clip's own.
        request = pipe.request("", **settings, image=Image.new("RGB", (1, 1)) if trainable.takes_actions else None)
        self.request = request
        self._shape = pipe.model.latent_shape(request)

        listed = StepsOptions.parse({"timesteps": given["timesteps"] or TIMESTEPS}, "--timesteps").timesteps
        evenly = (1000 * (1 - step / request.num_inference_steps) for step in range(request.num_inference_steps))
        self.timesteps, grid = (
            [round(1000 * shift_sigma(t / 1000, request.flow_shift or 1), 3) for t in (*ts, 0)]
            for ts in (listed, evenly)
        )
        # A step that would pass a kept timestep is split there, so that each state is where it says.
        self._grid = sorted({*self.timesteps, *grid}, reverse=True)
        if 4 * len(self.timesteps) * math.prod(self._shape) > MAX_ROW_BYTES * 0.99:
            raise VcoreError(f"a row would pass the limit of {MAX_ROW_BYTES >> 30} GiB. Keep fewer --timesteps")
        self.batch = min(max(_TOKENS_A_BATCH // math.prod(pipe.model.geometry(request).grid), 1), _MOST_IN_A_BATCH)
        self._plan = functools.cache(self._make_plan)

    def settings(self) -> dict[str, Any]:
        """All that decides the trajectories, beside the prompts."""
        request = self.request.model_dump(mode="json", exclude={"prompt", "fps", "sampler"}, exclude_none=True)
        return {**request, "timesteps": self.timesteps, "teacher": self._pipe.checkpoint.fingerprint()}

    @functools.cached_property
    def encoders(self) -> Encoders:
        """The pipeline's own, since it loads them with the DiT."""
        own = self._trainable
        names = [*own.text_parts, *((*own.video_parts, *own.image_parts) if own.takes_actions else ())]
        return Encoders({name: self._pipe.part(name) for name in names}, self._pipe.runtime)

    @functools.cached_property
    def _negative(self) -> Row:
        return self._trainable.encode_text(self.request.negative_prompt, self.encoders)

    def _make_plan(self, shape: tuple[int, ...], text_length: int, segments: tuple[int, ...]) -> Plan:
        model, runtime = self._pipe.model, self._pipe.runtime
        geometry = model.geometry(model.request_for((1, *shape), self.request))
        geometry = dataclasses.replace(geometry, text_length=text_length, segments=segments)
        return self._pipe.attention[1].plan(Case(geometry, runtime.device, runtime.dtype, len(self._grid) - 1))

    def _velocity(self, x: Tensor, step: int, rows: Sequence[Row], negative: bool) -> Tensor:
        def attention(text_length: int, segments: tuple[int, ...] = ()) -> Attention:
            plan = self._plan(x.shape[1:], text_length, segments)
            return Attention(self._pipe.attention[1], plan, step, negative=negative)

        name = next(name for name, (least, _) in self._trainable.experts().items() if self._grid[step] >= least)
        timesteps = x.new_full((len(x),), self._grid[step])
        return self._trainable.velocity(self._pipe.part(name), x, timesteps, rows, attention).float()

    def _states(self, x: Tensor, rows: Sequence[Row]) -> Iterator[Tensor]:
        for step, (timestep, following) in enumerate(itertools.pairwise(self._grid)):
            if timestep in self.timesteps:
                yield x
            velocity = self._velocity(x, step, rows, False)
            if (scale := self.request.cfg_scale(0, timestep / 1000)) > 1:
                velocity = guide(velocity, self._velocity(x, step, [self._negative] * len(x), True), scale)
            x = x - (timestep - following) / 1000 * velocity
        yield x

    def rows(self, conditions: Sequence[Row], seeds: Sequence[int], shape: Sequence[int] = ()) -> Iterator[Row]:
        """Each condition with its trajectory. `shape` is that of the latents, if it is not the request's."""
        shape, device = (1, *shape) if shape else self._shape, self._pipe.runtime.device
        noise = torch.cat([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        rows = [{name: x.to(device) for name, x in row.items()} for row in conditions]
        states = torch.stack(list(self._states(noise.to(device), rows)), 1).cpu()
        for condition, own in zip(conditions, states, strict=True):
            yield {**condition, STATES: own, STATE_TIMESTEPS: torch.tensor(self.timesteps)}
