"""Self-Forcing (arXiv 2506.08009): distribution matching on clips that a causal student makes as it will in use."""

import math
from collections.abc import Mapping
from typing import Literal, cast

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.few_steps import Timesteps
from vcore.latents import VIDEO, ByStream, Latents
from vcore.training import Batch, CausalNetwork, Network, Role, Task
from vcore_distill.matching import Matching, MatchingOptions
from vcore_distill.student import CAUSAL_TIMESTEPS, blocks_of


class SelfForcingOptions(MatchingOptions):
    """`exit_step` is the step whose prediction stands for a block: drawn for the clip, for each block, or the last.

    Blocks that begin before the latent frame `start_gradient_frame` get no gradient.
    """

    timesteps: Timesteps = CAUSAL_TIMESTEPS
    warp: bool = True
    exit_step: Literal["clip", "block", "last"] = "clip"
    start_gradient_frame: pydantic.NonNegativeInt = 0


class SelfForcing(Matching):
    options_type = SelfForcingOptions
    options: SelfForcingOptions
    block_wise = True

    def prepare(self, task: Task) -> None:
        super().prepare(task)
        self._blocks = blocks_of(task)
        if len(task.networks_of("student")) > 1 and self.options.exit_step != "clip":
            raise VcoreError("exit_step must be clip for several experts, so that each has updates of its own")

    def check(self, shape: tuple[int, ...], columns: Mapping[str, Tensor]) -> None:
        if self.options.start_gradient_frame > (last := self._blocks(shape[1])[-1].start):
            raise VcoreError(
                f"start_gradient_frame must be at most {last}, the latent frame where the last block begins"
            )

    def roles(self) -> Mapping[str, Role]:
        return {**super().roles(), "student": Role(exported=True, attention="causal")}

    def _exits(self, count: int, shared: torch.Generator) -> list[int]:
        """Alike on all ranks, which must make the same calls."""
        steps, rule = len(self.few_steps), self.options.exit_step
        drawn = torch.randint(steps, (count if rule == "block" else 1,), generator=shared).expand(count)
        return [steps - 1] * count if rule == "last" else drawn.tolist()

    def _next_input(self, noisy: Latents, clean: Latents, noise: Latents, step: int) -> Latents:
        """As the causal sampler has it. An expert before the last aims at the next one's first level, and not at 0."""
        now, after = self._steps[step : step + 2]
        later = next((own for own in self._steps[step:] if own.network != now.network), None)
        if not later:
            return clean.map(Tensor.lerp, noise, after.sigmas)
        aimed, kept = clean.map(Tensor.lerp, noisy, later.sigmas / now.sigmas), (1 - after.sigmas) / (1 - later.sigmas)
        spread = kept.map(
            lambda kept, to, aim: math.sqrt(max(to**2 - (kept * aim) ** 2, 0)), after.sigmas, later.sigmas
        )
        return kept * aimed + spread * noise

    def sample(self, networks: Mapping[str, Network], batch: Batch) -> tuple[str, Latents]:
        """Gradients cross neither steps nor blocks. Each expert remembers the finished blocks by itself."""
        blocks, learning, done = self._blocks(batch.shape[1]), torch.is_grad_enabled(), list[Tensor]()
        exits = self._exits(len(blocks), batch.shared)
        steps = self._steps[: max(exits) + 1]
        rollouts = {x.network: cast(CausalNetwork, networks[x.network]).rollout(batch.condition) for x in steps}
        noises = [batch.noises() for _ in steps]
        for block, last in zip(blocks, exits, strict=True):
            noisy, *fresh = (noise.map(Tensor.narrow, 2, block.start, len(block)) for noise in noises)
            with torch.no_grad():
                for number, step in enumerate(steps[:last]):
                    clean = step.predict(rollouts[step.network], noisy, block.start)
                    noisy = self._next_input(noisy, clean, fresh[number], number)
            with torch.set_grad_enabled(learning and block.start >= self.options.start_gradient_frame):
                video = steps[last].predict(rollouts[steps[last].network], noisy, block.start)[VIDEO]
            done.append(video)
            with torch.no_grad():  # What later blocks see of this one.
                for rollout in rollouts.values() if block is not blocks[-1] else ():
                    rollout(video, video.new_zeros(len(video)), block.start)
        return steps[-1].network, ByStream({VIDEO: torch.cat(done, 2)})
