"""The flags of `vcore sta calibrate`."""

from pathlib import Path
from typing import Annotated

from vcore.commands import Flags, flag, group


def calibrate(
    words: Flags.Words = None,
    prompts: Flags.Prompts = None,
    model: Flags.Model = None,
    output: Annotated[Path | None, flag("-o", "--output", metavar="FILE", help="strategy.json by default.")] = None,
    skip_time_steps: Annotated[
        int | None, flag("--skip-time-steps", "--dense-steps", help="First steps that stay dense; 30% by default.")
    ] = None,
    error_budget: Annotated[
        float | None, flag(help="Give each head its sparsest window whose relative error is at most this.")
    ] = None,
    sparsity: Annotated[
        list[float] | None, flag(help="Try the largest windows this sparse: 0.8, or with a budget 0.9, 0.8 and 0.5.")
    ] = None,
    window: Annotated[list[str] | None, flag(metavar="T,H,W", help="Try these windows, in tiles, instead.")] = None,
    search: Annotated[
        list[Path] | None, flag(metavar="FILE", help="A kept search to use, one for each prompt.")
    ] = None,
    tile: Annotated[str | None, flag(metavar="T,H,W", help="In tokens; 6,8,8 by default.")] = None,
    branches: Annotated[str | None, flag(help="Which CFG branches count: both (the default) or positive.")] = None,
    image: Flags.Image = None,
    seed: Flags.Seed = None,
    height: Flags.Pixels = None,
    width: Flags.Pixels = None,
    num_frames: Flags.NumFrames = None,
    steps: Flags.Steps = None,
    guidance_scale: Flags.GuidanceScale = None,
    flow_shift: Flags.FlowShift = None,
    preset: Flags.Preset = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    assignments: Flags.Assignments = None,
    config: Flags.Config = None,
    overwrite: Flags.Overwrite = False,
) -> None:
    """Find a window for each step, layer and head. Give a few prompts, and the size and steps that you will use.

    Each prompt's search is kept beside the output, so a rerun resumes, and one with another budget only tunes.
    """
    given = dict(locals())

    from vcore_attn_sta.calibration import run

    run(given)


sta = group("Sliding Tile Attention.", calibrate)
