"""Denoises a clip block by block, and yields each block as soon as it is finished."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import Branch
from vcore.stage import Run, State
from vcore_wan.causal.attention import Causal
from vcore_wan.causal.history import History
from vcore_wan.denoiser import WanDenoiser
from vcore_wan.spec import EXPERTS


def _on_device(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return (x.contiguous().pin_memory() if device.type == "cuda" and x.is_cpu else x).to(device, non_blocking=True)


class CausalDenoiser(WanDenoiser):
    """An image is the whole first block."""

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        assert self.spec.blocks
        self._blocks, self.pinned = self.spec.blocks.blocks(run.model.latent_shape(run.request)[2]), None
        self.rounds = len(self._blocks) - (self.image.latents is not None)
        backend = run.attention(run.model.geometry(run.request)).backend
        # Experts may displace each other, and a subclass of the backend may act otherwise at each step.
        self._replays = len(self.spec.experts) == 1 and type(backend) is Causal and run.can_replay("dit")
        self._histories: dict[tuple[int, Branch], History] = {}

    def _history(self, expert: int, branch: Branch) -> History:
        if (expert, branch) not in self._histories:
            context = self.context(self.run.part(list(EXPERTS)[expert]), branch)
            # A guidance's own function may do what a recording cannot hold.
            self._histories[expert, branch] = History(
                self.run, expert, branch, context, self._replays and not branch.mix
            )
        return self._histories[expert, branch]

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        history = self._history(self.request.expert(step, sigmas[VIDEO]), branch)
        return ByStream({VIDEO: history(self._block, x[VIDEO], sigmas[VIDEO], step)})

    def chunks(self, noise: Latents, sample: Callable[[Latents], Latents]) -> Iterator[Latents]:
        for block, following in itertools.zip_longest(self._blocks, self._blocks[1:]):
            self._block = block
            if self.image.latents is not None and block.start == 0:
                latents = ByStream({VIDEO: self.image.latents})
            else:
                start = _on_device(noise[VIDEO][:, :, block.start : block.stop], self.run.runtime.device)
                latents = sample(ByStream({VIDEO: start}))
            if following and block.start:  # While the device works on this block. The first frames must not wait.
                for history in self._histories.values():
                    history.record(following)
            yield latents
            for expert, branch in itertools.product(range(len(self.spec.experts) if following else 0), self.branches):
                self._history(expert, branch)(block, latents[VIDEO], 0, None)
