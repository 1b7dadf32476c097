"""One role's DiT: float32 master weights, computing in the run's precision."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from vcore.attention import Attention, Plan, SelfAttention
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream
from vcore.layers import fuse
from vcore.parallel import sharding
from vcore.parts import DiT
from vcore.runtime import Runtime, triton_obstacle
from vcore.trainable import Row
from vcore.training import Rollout
from vcore.transform import Transform, load_transformed
from vcore_train import blocks
from vcore_train.adapter import Adapter
from vcore_train.seeds import generator_for

if TYPE_CHECKING:
    from vcore_train.job import Job
    from vcore_train.roles import RoleModel

# Compiling takes about a minute, which a smaller model or a shorter run would not repay.
_LEAST_PARAMETERS_TO_COMPILE, _LEAST_STEPS_TO_COMPILE = 100_000_000, 50


class _EachBlock(Transform):
    def __init__(self, work: Callable[[nn.Module], None]) -> None:
        super().__init__()
        self._work = work

    def apply(self, block: nn.Module, name: str) -> None:
        self._work(block)


class DiTNetwork:
    """Implements `vcore.training.CausalNetwork`. `trained` holds the parameters that the optimiser moves."""

    def __init__(self, role: "RoleModel", job: "Job") -> None:
        config, runtime = job.config, job.runtime
        self.role, self._job, self.backend = role, job, role.backend
        self.dit, self.part = cast(DiT, role.part.module), role.part
        self._dtypes = {name: self.part.dtype_of(name, runtime) for name, _ in self.dit.named_parameters()}
        self.adapter = (
            Adapter(role.targets, config.lora, config.seed, runtime.device) if config.lora and role.targets else None
        )
        self.trained = self._load()
        self._plan = functools.lru_cache(maxsize=64)(self._make_plan)

        on_gpu = runtime.device.type == "cuda" and not triton_obstacle(runtime.device)
        fuse(self.dit, on_gpu and runtime.dtype != torch.float32)
        large = sum(parameter.numel() for parameter in self.dit.parameters()) >= _LEAST_PARAMETERS_TO_COMPILE
        compile = (
            on_gpu and large and config.steps >= _LEAST_STEPS_TO_COMPILE if config.compile is None else config.compile
        )
        names = {module: name for name, module in self.dit.named_modules()}
        for block in self.dit.repeated_blocks():
            blocks.take_over(block, names[block], self._derive, compile, config.activation_checkpointing)
        inside = {module for block in self.dit.repeated_blocks() for module in block.modules()}
        self._outside = blocks.slots_of({name: module for module, name in names.items() if module not in inside})

    def _load(self) -> dict[str, nn.Parameter]:
        """A backend's own weights are trained in full beside a LoRA, and start afresh if the checkpoint has none."""
        role, runtime, mesh = self.role, self._job.runtime, self._job.ranks.mesh
        full, prefixes = role.trainable and not self.adapter, {x: name for name, x in self.dit.named_modules()}

        def finish(block: nn.Module) -> None:
            block.requires_grad_(full)
            for layer in (x for x in block.modules() if isinstance(x, SelfAttention) and role.trainable):
                if layer.weights is None:
                    with torch.random.fork_rng(devices=[]):
                        torch.set_rng_state(generator_for(self._job.config.seed, "backend", layer.layer).get_state())
                        layer.weights = self.backend.layer_weights(layer.heads, layer.head_dim)
                layer.to(runtime.device, torch.float32).requires_grad_()
            own = dict(block.named_parameters(prefixes[block]))
            usual = [p for name, p in own.items() if self._dtypes.setdefault(name, runtime.dtype) == runtime.dtype]
            if mesh:  # FSDP takes parameters of one kind. The others are small, and stay on every rank.
                sharding.shard(block, [p for p in usual if p.requires_grad == full], mesh, runtime.dtype)

        stored_as = Runtime(runtime.device, torch.float32) if full else runtime
        load_transformed(self.part, role.pipe.checkpoint, stored_as, [_EachBlock(finish)])
        if full:
            self.dit.requires_grad_()
        if mesh:
            sharding.join_shards(self.dit, mesh, runtime.dtype)
        trained = {name: parameter for name, parameter in self.dit.named_parameters() if parameter.requires_grad}
        return trained | (self.adapter.factors if self.adapter else {})

    def weight(self, name: str, parameter: Tensor, trained: Mapping[str, Tensor]) -> Tensor:
        """The DiT's parameter `name`, if the trained ones had these values."""
        return self.adapter.merged(name, parameter, trained) if self.adapter else parameter

    def _derive(self, name: str, parameter: Tensor) -> Tensor:
        return self.weight(name, parameter, self.trained).to(self._dtypes[name])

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
        with blocks.derived(self._outside, self._derive):
            return self.role.model.velocities(self.dit, latents, timesteps, condition, attention).map(Tensor.float)
