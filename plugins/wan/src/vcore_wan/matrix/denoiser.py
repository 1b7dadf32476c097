"""The prediction from a picture and actions, for a whole clip or block by block."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import Branch, Denoiser
from vcore.stage import Run, State
from vcore_wan.causal.blockwise import BlockwiseDenoiser, on_device
from vcore_wan.denoiser import draw
from vcore_wan.dit import Context
from vcore_wan.matrix.conditioning import PICTURE, SEEN, with_picture
from vcore_wan.matrix.controls import Controls, windows
from vcore_wan.matrix.live import Tape
from vcore_wan.matrix.spec import GameRequest, spec_of


class GameDenoiser(Denoiser):
    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        self.spec = spec_of(run.model)
        self.tape = Tape(Controls.of(self.spec.actions), cast(GameRequest, run.request).actions)
        self._context: Context | None = None

    def noise(self, shape: Sequence[int]) -> Tensor:
        return draw(shape, self.run)

    def context(self, dit: Any, branch: Branch) -> Context:
        return dit.context(self.state[SEEN])

    def begin(self, block: range) -> None:
        if (picture := next(self.state[PICTURE], None)) is None:
            picture = self._picture[:, :, -1:].expand(-1, -1, len(block), -1, -1)
        self._picture: Tensor = picture[:, :, : len(block)]
        config, stride, self._first = self.spec.actions, self.spec.vae.time_stride, block.start
        # Last, so that the keys are the newest.
        self.tape.extend(stride * (block.stop - 1) + 1, self.run.received())
        read = range(max(stride * block.start - config.rows, 0), len(self.tape))
        actions = windows(self.tape.rows(read), block, config, read.start)[None]
        self._actions = on_device(actions, self.run.runtime.device)

    def inputs(self, latents: Tensor) -> Sequence[Tensor]:
        return with_picture(latents, self._picture, self._first, self.spec.vae.time_stride), self._actions

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        dit, sigma = self.run.part("dit"), sigmas[VIDEO]
        if self._context is None:
            self._context = self.context(dit, branch)
            self.begin(range(x[VIDEO].shape[2]))
        (latents, actions), attention = self.inputs(x[VIDEO]), self.attention(branch, step, sigma)
        timesteps = latents.new_full((1,), 1000 * sigma)
        return ByStream({VIDEO: dit(latents, timesteps, self._context, attention, None, actions)})


class CausalGameDenoiser(GameDenoiser, BlockwiseDenoiser):
    __call__ = BlockwiseDenoiser.__call__

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        if run.endless:
            run.outputs["actions"] = self.tape
