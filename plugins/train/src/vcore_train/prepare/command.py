"""The flags of `vcore prepare`."""

from pathlib import Path
from typing import Annotated

import typer

from vcore.commands import Flags, flag, on_ranks


def prepare(
    source: Annotated[
        Path, typer.Argument(help="A folder of clips, a file that lists them, or a prompts file.", show_default=False)
    ],
    output: Annotated[Path, flag("-o", "--output", "--output-dir", metavar="FOLDER", help="Where the set goes.")],
    model: Flags.Model = None,
    height: Annotated[int | None, flag(help="With --width, one size for every clip.")] = None,
    width: Flags.Pixels = None,
    buckets: Annotated[
        bool | None,
        flag("--buckets/--no-buckets", help="Keep each clip near its own shape; on unless a size is given."),
    ] = None,
    num_frames: Flags.NumFrames = None,
    min_frames: Annotated[int | None, flag(help="Skip shorter videos; a quarter of --num-frames by default.")] = None,
    fps: Annotated[float | None, flag("--fps", "--train-fps", help="Resample to this frame rate.")] = None,
    clips: Annotated[int | None, flag(help="Cut up to this many clips from a video, one after another.")] = None,
    i2v: Annotated[bool, flag("--i2v", help="Encode first frames, for a model that may take an image.")] = False,
    text_only: Annotated[bool, flag("--text-only", help="Encode the captions alone.")] = False,
    caption: Annotated[str | None, flag(metavar="TEXT", help="For clips that have none.")] = None,
    trigger: Annotated[str | None, flag(metavar="WORD", help="Put this before each caption that lacks it.")] = None,
    caption_column: Annotated[str | None, flag(metavar="NAME", help="Which column holds the captions.")] = None,
    trajectories: Annotated[
        bool,
        flag("--trajectories", help="Sample each prompt with the model, and keep states on the way, for ode-init."),
    ] = False,
    timesteps: Annotated[
        str | None, flag(metavar="LIST", help="Which states to keep, before the shift; 1000,750,500,250 by default.")
    ] = None,
    steps: Annotated[
        int | None, flag("--steps", "--num-inference-steps", help="A trajectory's Euler steps; 48 by default.")
    ] = None,
    guidance_scale: Flags.GuidanceScale = None,
    flow_shift: Flags.FlowShift = None,
    negative_prompt: Annotated[str | None, flag(metavar="TEXT", help="For the trajectories' guidance.")] = None,
    seed: Annotated[
        int | None, flag(help="The first trajectory's, 0 if not given. Each next one takes one more.")
    ] = None,
    preset: Flags.Preset = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    num_gpus: Flags.NumGpus = None,
    model_option: Annotated[list[str] | None, flag(metavar="NAME=VALUE", help="Such as vae_dtype=float32.")] = None,
    overwrite: Annotated[
        bool, flag("--overwrite", help="Replace the folder's set, once the new one is whole.")
    ] = False,
) -> None:
    """Encode clips and their captions, prompts alone, or a teacher's trajectories, as a training set.

    Sizes and the frame rate are the model's unless given. Run the same command again to resume.
    """
    given = dict(locals())

    from vcore_train.prepare.run import run

    on_ranks(lambda world: run(given, world), num_gpus, device)
