"""ODE-init (CausVid, arXiv 2412.07772): a causal student learns to jump to the end of its teacher's trajectories."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.few_steps import Timesteps
from vcore.trainable import STATE_TIMESTEPS, STATES
from vcore.training import Batch, Loss, Network, Role, Task, TrainingMethod, noise_level
from vcore_distill.student import CAUSAL_TIMESTEPS, StudentOptions, blocks_of, timesteps_of

# A stored state may stand for a step this far from it. FastVideo's first state is at 996.
_NEAR = 10


class ODEInitOptions(StudentOptions):
    timesteps: Timesteps = CAUSAL_TIMESTEPS
    warp: bool = True


class ODEInit(TrainingMethod):
    options_type = ODEInitOptions
    options: ODEInitOptions
    needs_clips = False
    block_wise = takes_streams = takes_experts = True
    columns = (STATES, STATE_TIMESTEPS)
    few_steps: list[float]

    def prepare(self, task: Task) -> None:
        if self.options.shift and not self.options.warp:
            raise VcoreError("ode-init's shift has no effect without warp")
        self._steps, self._blocks = self.options.steps_for(task), blocks_of(task)
        self.few_steps = timesteps_of(self._steps)

    def roles(self) -> Mapping[str, Role]:
        return {"student": Role(exported=True, attention="causal")}

    def _nearest(self, stored: Tensor) -> Tensor:
        """The stored state for each of the student's steps, and then the final one."""
        distances, states = (stored - stored.new_tensor([*self.few_steps, 0])[:, None]).abs().min(1)
        if distances.max() > _NEAR:
            has, needs = (", ".join(f"{t:.5g}" for t in ts) for ts in (stored.tolist(), self.few_steps))
            raise VcoreError(
                f"the student's timesteps are {needs}, and the trajectories have states at {has}. "
                "Give ode-init the timesteps and shift that they were prepared with"
            )
        return states

    def check(self, shape: tuple[int, ...], columns: Mapping[str, Tensor]) -> None:
        self._nearest(columns[STATE_TIMESTEPS])

    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        for name in dict.fromkeys(step.network for step in self._steps):
            yield self._loss(name, networks[name], batch)

    def _loss(self, name: str, network: Network, batch: Batch) -> Loss:
        """Each block takes the state of one of the expert's steps, or as context the final one, as in sampling."""
        offered = torch.tensor([*(n for n, step in enumerate(self._steps) if step.network == name), len(self._steps)])
        lengths = torch.tensor([len(block) for block in self._blocks(batch.shape[1])])
        choices = offered[(batch.uniform(len(lengths)) * len(offered)).long()].repeat_interleave(lengths, 1)
        samples, frames = [], torch.arange(batch.shape[1])
        for row, choice in zip(batch.columns, choices, strict=True):
            states, nearest = row[STATES].float(), self._nearest(row[STATE_TIMESTEPS])
            own = nearest[choice]
            samples.append(
                (states[own, :, frames].transpose(0, 1), row[STATE_TIMESTEPS][own].float(), states[nearest[-1]])
            )
        noisy, timesteps, final = (torch.stack(x).to(batch.device) for x in zip(*samples, strict=True))
        clean = noisy - noise_level(timesteps) * network(noisy, timesteps, batch.condition)
        # At timestep 0 the prediction is the input, so those frames add nothing to the sum.
        errors = (clean - final).square().mean((1, 3, 4)).sum(1) / timesteps.count_nonzero(1).clamp_min(1)
        return Loss(name, errors.mean(), previews={"teacher": final, "prediction": clean})
