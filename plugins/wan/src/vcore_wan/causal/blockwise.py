"""Denoises a clip block by block, and yields each block as soon as it is finished."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import Branch, Denoiser
from vcore.stage import Run, State
from vcore_wan.causal.attention import Causal
from vcore_wan.causal.history import History
from vcore_wan.causal.live import Blockwise
from vcore_wan.causal.noise import drawn_by_block
from vcore_wan.dit import Context


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return (x.contiguous().pin_memory() if device.type == "cuda" and x.is_cpu else x).to(device, non_blocking=True)


class BlockwiseDenoiser(Denoiser):
    experts: Sequence[str] = ("dit",)
    first_block: Tensor | None = None
    """The latents of the first block, if they are given."""

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        self._options, self._shape = cast(Blockwise, run.model.live()).blocks, run.model.latent_shape(run.request)
        self.histories: dict[tuple[int, Branch], History] = {}

    @abstractmethod
    def context(self, dit: Any, branch: Branch) -> Context: ...

    @abstractmethod
    def begin(self, block: range) -> None:
        """Take in what has been sent. The block's steps follow at once."""

    def inputs(self, latents: Tensor) -> Sequence[Tensor]:
        """What the DiT takes of the present block."""
        return [latents]

    def expert(self, step: int, sigma: float) -> int:
        return 0

    def _history(self, expert: int, branch: Branch) -> History:
        if (expert, branch) not in self.histories:
            run, part = self.run, self.experts[expert]
            context, backend = (
                self.context(run.part(part), branch),
                run.attention(run.model.geometry(run.request)).backend,
            )
            # Experts may displace each other, a subclass of the backend may act otherwise at each step, and a
            # guidance's own function may do what a recording cannot hold.
            replays = len(self.experts) == 1 and type(backend) is Causal and not branch.mix and run.can_replay(part)
            options = backend.options if replays and isinstance(backend, Causal) else None
            self.histories[expert, branch] = History(run, part, expert, branch, context, options)
        return self.histories[expert, branch]

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        history = self._history(self.expert(step, sigmas[VIDEO]), branch)
        return ByStream({VIDEO: history(self._block, self.inputs(x[VIDEO]), sigmas[VIDEO], step)})

    def _start(self, noise: Tensor, block: range) -> Tensor:
        if drawn_by_block(self.run):
            return self.noise((*self._shape[:2], len(block), *self._shape[3:]))
        return on_device(noise[:, :, block.start : block.stop], self.run.runtime.device)

    def chunks(self, noise: Latents, sample: Callable[[Latents], Latents]) -> Iterator[Latents]:
        listed, endless = self._options.blocks(self._shape[2]), self.run.endless
        self.rounds = 0 if endless else len(listed) - (self.first_block is not None)
        for block, following in itertools.pairwise(self._options.endless_blocks() if endless else [*listed, range(0)]):
            self._block = block
            if self.first_block is not None and block.start == 0:
                latents = ByStream({VIDEO: self.first_block})
            else:
                start = self._start(noise[VIDEO], block)
                self.begin(block)
                latents = sample(ByStream({VIDEO: start}))
            if following and block.start:  # While the device works on this block. The first frames must not wait.
                for history in self.histories.values():
                    history.record(following)
            yield latents
            for expert, branch in itertools.product(range(len(self.experts) if following else 0), self.branches):
                self._history(expert, branch)(block, self.inputs(latents[VIDEO]), 0, None)
