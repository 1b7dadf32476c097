"""`vcore compare`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from vcore.cli.terminal import show


def compare(
    first: Annotated[Path, typer.Argument(metavar="A", show_default=False)],
    second: Annotated[Path, typer.Argument(metavar="B", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; psnr is null for equal clips.")] = False,
) -> None:
    """Measure PSNR and SSIM between two videos or images of the same size and length."""
    from vcore.media.metrics import similarity
    from vcore.media.read import read_frames

    result = similarity(read_frames(first, alpha=True), read_frames(second, alpha=True))
    if as_json:
        psnr = result.psnr if math.isfinite(result.psnr) else None
        show(json.dumps({"frames": result.frames, "psnr": psnr, "ssim": result.ssim}))
    else:
        show(f"PSNR {result.psnr:.2f} dB, SSIM {result.ssim:.4f}, {result.frames} frames")
