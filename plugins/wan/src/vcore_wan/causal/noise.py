"""The causal sampler's noise, as FastVideo draws it: for the whole clip at once, in the DiT's precision."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from vcore.stage import NOISE, Field, Run, Stage, State


def drawn_by_block(run: Run) -> bool:
    """A stream without end draws each block's noise as it comes to it, and so does its replay."""
    return run.endless or getattr(run.request, "noise", None) == "block"


class Drawing:
    """On a thread, from a copy of the request's generator, which other stages may use meanwhile."""

    def __init__(self, run: Run) -> None:
        self.start, self.generator = run.generator.get_state(), run.generator.clone_state()
        pool, shape = ThreadPoolExecutor(1), run.model.latent_shape(run.request)
        self.noise = pool.submit(torch.randn, shape, generator=self.generator, dtype=run.runtime.dtype)
        pool.shutdown(wait=False)

    def finish(self, run: Run) -> Tensor:
        """The noise and the generator are as if it had been drawn now."""
        if not torch.equal(self.start, run.generator.get_state()):
            return Drawing(run).finish(run)
        noise = self.noise.result()
        run.generator.set_state(self.generator.get_state())
        return noise


DRAWING: Field[Drawing | None] = Field("drawing")


class StartNoise(Stage):
    """Drawing takes as long as encoding the text, and both stand before the first frame. So they run side by side."""

    name = "draw"
    provides = (DRAWING,)

    def run(self, state: State, run: Run) -> None:
        state[DRAWING] = Drawing(run) if run.request.latents is None and not drawn_by_block(run) else None


class CausalNoise(Stage):
    """It stays on the host, since a clip may be long. It is empty if it is drawn block by block."""

    name = "noise"
    needs, provides = (DRAWING,), (NOISE,)

    def run(self, state: State, run: Run) -> None:
        noise = drawing.finish(run) if (drawing := state[DRAWING]) else run.request.latents
        state[NOISE] = torch.empty(0) if noise is None else noise.detach().to("cpu", torch.float32)
