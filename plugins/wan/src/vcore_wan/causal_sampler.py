"""The sampler of causal checkpoints, which yields each block of frames as soon as it is denoised."""

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from vcore.few_steps import nearest_level, warped
from vcore.sampling import draw_by_frame, guided
from vcore.stage import LATENTS, NOISE, Run, Stage, State
from vcore_wan.causal_attention import Causal, CausalOptions
from vcore_wan.causal_branch import Branch
from vcore_wan.conditioning import IMAGE, TEXT, Prompts
from vcore_wan.request import WanRequest
from vcore_wan.samplers import EXPERTS


def _on_device(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return (x.contiguous().pin_memory() if device.type == "cuda" and x.is_cpu else x).to(device, non_blocking=True)


class Memory:
    """What one request keeps between blocks."""

    def __init__(self, run: Run, prompts: Prompts, replays: bool) -> None:
        self.run, self.request = run, cast(WanRequest, run.request)
        self._prompts, self._replays = prompts, replays
        self.branches: dict[tuple[int, bool], Branch] = {}

    def velocity(self, expert: int, block: range, latents: Tensor, timestep: float, step: int | None) -> Tensor:
        def predict(negative: bool) -> Tensor:
            if (expert, negative) not in self.branches:
                text = cast(Tensor, self._prompts.negative if negative else self._prompts.positive)
                self.branches[expert, negative] = Branch(self.run, EXPERTS[expert], text, negative, self._replays)
            return self.branches[expert, negative](block, latents, timestep, step)

        scale = self.request.scale(expert)
        return predict(False).float() if scale == 1 else guided(self.run, predict, scale)


class Blockwise(Stage):
    name = "denoise"
    provides = (LATENTS,)
    overlaps = True

    def __init__(self, boundary: float | None, takes_image: bool) -> None:
        super().__init__()
        self.boundary = boundary
        self.needs = (NOISE, TEXT, IMAGE) if takes_image else (NOISE, TEXT)
        self.uses = EXPERTS[: 1 if boundary is None else 2]

    def run(self, state: State, run: Run) -> None:
        image = state[IMAGE].latent if IMAGE in self.needs else None
        backend = run.attention(run.model.geometry(run.request)).backend
        # Experts may displace each other, and a subclass of the backend may act otherwise at each step.
        replays = len(self.uses) == 1 and type(backend) is Causal and run.can_replay(EXPERTS[0])
        blocks = cast(CausalOptions, backend.options).blocks(state[NOISE].shape[2])
        state[LATENTS] = self._blocks(blocks, state[NOISE], image, Memory(run, state[TEXT], replays))

    def _steps(self, block: range, x: Tensor, memory: Memory) -> Iterator[Tensor]:
        """The first of two experts aims at the boundary between them, and not at the clean latents."""
        run, shift = memory.run, memory.request.flow_shift or 1
        sigmas = [warped(timestep, shift) for timestep in memory.request.timesteps or ()]
        boundary = (self.boundary or 0) / 1000
        edge = nearest_level(boundary, shift) if boundary else 0
        for step, (sigma, following) in enumerate(zip(sigmas, [*sigmas[1:], None], strict=True)):
            expert = int(sigma < boundary)
            aim = edge if expert == 0 and following is not None else 0
            x = x - (sigma - aim) * memory.velocity(expert, block, x, 1000 * sigma, step)
            if following is not None:
                noise = draw_by_frame(x.shape, run, run.runtime.dtype)
                if not aim or following >= boundary:  # At the hand-over the latents go on as they are.
                    kept = (1 - following) / (1 - aim)
                    x = kept * x + math.sqrt(max(following**2 - (kept * aim) ** 2, 0)) * noise
            yield x

    def _blocks(self, blocks: list[range], noise: Tensor, image: Tensor | None, memory: Memory) -> Iterator[Tensor]:
        run, steps, done = memory.run, memory.request.num_inference_steps, 0
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            if image is not None and block.start == 0:
                latents = image
            else:
                start = _on_device(noise[:, :, block.start : block.stop], run.runtime.device)
                for latents in self._steps(block, start, memory):
                    run.step(done := done + 1, steps * (len(blocks) - (image is not None)), "latents", latents)
            if following and block.start:  # While the device works on this block. The first frames must not wait.
                for branch in memory.branches.values():
                    branch.record(following)
            yield latents
            for expert in range(len(self.uses) if following else 0):
                memory.velocity(expert, block, latents, 0, None)
