"""Compares a transformed DiT with the plain one."""

import torch

from vcore.testing._common import Settings, component, distance, doing, require
from vcore.testing._videos import Source, generate, open_pipeline, same
from vcore.transform import Transform


def check_transform(
    transform: str | type[Transform],
    options: Settings = None,
    *,
    tolerance: float = 0.1,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    checkpoint: Source = None,
    settings: Settings = None,
) -> None:
    """Check that a transform moves the latents by at most `tolerance` (relative L2), tells its sizes, and streams."""
    title, made = component("transform", transform, options)
    with doing(title):
        plain, pipe, streamed = (
            open_pipeline(checkpoint, device=device, dtype=dtype, transforms=transforms, placement=placement)
            for transforms, placement in (([], "resident"), ([made], "resident"), ([made], "streamed"))
        )
        video = generate(pipe, settings)
        error = distance(video.latents, generate(plain, settings).latents)
        require(error <= tolerance, f"it moved the latents by {error:.2g}, where {tolerance:.2g} is allowed")
        for name in pipe._engine.store.targets:
            told = sum(pipe._engine.store.footprints[name].blocks)
            found = sum(x.nbytes for block in pipe.part(name).repeated_blocks() for x in block.parameters())
            advice = "Mend `sizes`, and keep weights as parameters, since buffers are not streamed"
            require(abs(found - told) <= told / 50, f"the blocks' parameters take {found} bytes, not {told}. {advice}")
        with doing("loaded again, with its blocks streamed"):
            require(same(video, generate(streamed, settings)), "the video changed. Keep nothing of a block on `self`")
