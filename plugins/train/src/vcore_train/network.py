"""One role's DiT as its method sees it: a function from latents to their velocity."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vcore.attention import Attention, Plan
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream
from vcore.layers import fuse
from vcore.runtime import triton_obstacle
from vcore.trainable import Row
from vcore.training import Rollout
from vcore_train import blocks
from vcore_train.adapter import Adapter
from vcore_train.loading import Loaded
from vcore_train.recomputation import Recomputation
from vcore_train.working import WorkingWeights

if TYPE_CHECKING:
    from vcore_train.job import Job
    from vcore_train.roles import RoleModel


class DiTNetwork:
    """Implements `vcore.training.CausalNetwork` and `PartNetwork`. `trained` holds what the optimiser moves."""

    def __init__(self, role: "RoleModel", job: "Job", loaded: Loaded, recomputation: Recomputation) -> None:
        config, runtime = job.config, job.runtime
        self.role, self._job, self.backend = role, job, role.backend
        self.dit, self.part, self.adapter = loaded.dit, role.part, None
        self.trained = {name: parameter for name, parameter in self.dit.named_parameters() if parameter.requires_grad}
        if config.lora and role.targets:
            self.adapter = Adapter(role.targets, config.lora, config.seed, runtime.device, role.start_factors)
            self.trained |= self.adapter.factors
        self._weights = WorkingWeights(self.dit, loaded.dtypes, self.adapter, loaded.streamed)
        self._plan = functools.lru_cache(maxsize=64)(self._make_plan)

        on_gpu = runtime.device.type == "cuda" and not triton_obstacle(runtime.device)
        fuse(self.dit, on_gpu and runtime.dtype != torch.float32)
        blocks.take_over(self.dit.repeated_blocks(), self._weights, role.compiles, recomputation)

    def weight(self, name: str, parameter: Tensor, trained: Mapping[str, Tensor]) -> Tensor:
        """The DiT's parameter `name`, if the trained ones had these values."""
        return self.adapter.merged(name, parameter, trained) if self.adapter else parameter

    def apply(self, function: Callable[[Any], Any]) -> Any:
        with self._weights.outside_blocks():
            return function(self.dit)

    def set_step(self, step: int) -> None:
        if self.role.schedule and (backend := self.role.backend_at(step)).options != self.backend.options:
            self.backend = backend
            self._plan.cache_clear()

    def _make_plan(
        self, shape: tuple[int, ...], text_length: int, segments: tuple[int, ...], needs_grad: bool, first_frame: int
    ) -> Plan:
        case = self.role.case(shape, text_length, needs_grad, segments)
        geometry = dataclasses.replace(case.geometry, first_frame=first_frame)
        return self.backend.plan(dataclasses.replace(case, geometry=geometry))

    def __call__(self, latents: Any, timesteps: Any, condition: Sequence[Row]) -> Any:
        return self._velocity(condition, None, latents, timesteps, 0)

    def rollout(self, condition: Sequence[Row]) -> Rollout:
        if not (causality := self.role.model.causality()):
            raise VcoreError(f"the {self.role.name} cannot go block by block with the attention {self.role.attention}")
        return functools.partial(self._velocity, condition, causality.rollout_state())

    def _velocity(
        self, condition: Sequence[Row], state: dict[Any, Any] | None, latents: Any, timesteps: Any, first_frame: int
    ) -> Any:
        """The latents and timesteps are the video's tensors, or are both by stream."""
        if isinstance(latents, Tensor):
            return self._velocity(condition, state, {VIDEO: latents}, timesteps, first_frame)[VIDEO]
        latents = ByStream(latents).map(Tensor.float)
        count, shape = len(latents[VIDEO]), latents[VIDEO].shape[1:]
        if len(condition) != count:
            raise VcoreError(f"a network got {count} latents with the conditions of {len(condition)}")

        def attention(text_length: int, segments: tuple[int, ...] = ()) -> Attention:
            plan = self._plan(shape, text_length, segments, torch.is_grad_enabled(), first_frame)
            return Attention(self.backend, plan, state={} if state is None else state, ranks=self._job.ranks.tokens)

        timesteps = latents.map(lambda x, own: own.to(x.device, torch.float32).contiguous(), timesteps)
        with self._weights.outside_blocks():
            return self.role.model.velocities(self.dit, latents, timesteps, condition, attention).map(Tensor.float)
