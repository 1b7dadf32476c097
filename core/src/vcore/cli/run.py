"""The flags of `vcore run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vcore.cli.config import gather
from vcore.errors import VcoreError


def _flag(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def run(
    words: Annotated[str | None, typer.Argument(metavar="PROMPT", help="What to show.", show_default=False)] = None,
    model: Annotated[str | None, _flag("-m", "--model", "--model-path", help="Hub id, folder or name.")] = None,
    output: Annotated[
        str | None, _flag("-o", "--output", "--output-path", metavar="PATH", help="An .mp4, .gif or .png, or a folder.")
    ] = None,
    prompt: Annotated[str | None, _flag("--prompt", help="The same as PROMPT.")] = None,
    prompts: Annotated[
        str | None, _flag("--prompts", metavar="FILE", help="One video a row of a .txt, .csv, .json or .jsonl.")
    ] = None,
    image: Annotated[str | None, _flag("--image", "--image-path", metavar="FILE", help="The first frame.")] = None,
    negative_prompt: Annotated[str | None, _flag(help="What to steer away from.")] = None,
    seed: Annotated[int | None, _flag(help="Random if not given.")] = None,
    height: Annotated[int | None, _flag(help="In pixels.")] = None,
    width: Annotated[int | None, _flag(help="In pixels.")] = None,
    num_frames: Annotated[int | None, _flag(help="The clip's length.")] = None,
    fps: Annotated[float | None, _flag(help="Playback rate.")] = None,
    steps: Annotated[int | None, _flag("--steps", "--num-inference-steps", help="Denoising steps.")] = None,
    guidance_scale: Annotated[float | None, _flag(help="Classifier-free guidance; 1 for none.")] = None,
    guidance_scale_2: Annotated[float | None, _flag(help="The same for a second expert.")] = None,
    flow_shift: Annotated[float | None, _flag(help="Higher spends more steps at high noise.")] = None,
    attention: Annotated[str | None, _flag(metavar="NAME", help="Attention backend; see `vcore plugins`.")] = None,
    stages: Annotated[list[str] | None, _flag("--stage", metavar="NAME", help="Add a plugin's stage.")] = None,
    device: Annotated[str | None, _flag(help="cpu, cuda or cuda:N.")] = None,
    dtype: Annotated[str | None, _flag(help="bfloat16, float16 or float32.")] = None,
    kernels: Annotated[str | None, _flag(help="auto, triton (fused layers) or torch.")] = None,
    quantize: Annotated[str | None, _flag(metavar="fp8", help="FP8 linear layers; lossy.")] = None,
    teacache: Annotated[bool | None, _flag("--teacache", help="Skip steps that change little; lossy.")] = None,
    num_gpus: Annotated[int | None, _flag("--num-gpus", "--sp-size", help="Only 1 is supported.")] = None,
    preset: Annotated[str | None, _flag(metavar="NAME", help="Which published defaults to use.")] = None,
    assignments: Annotated[
        list[str] | None, _flag("--set", metavar="NAME=VALUE", help="Any setting, such as model.vae_dtype=float32.")
    ] = None,
    config: Annotated[Path | None, _flag(metavar="FILE", help="Settings in YAML, JSON or TOML; flags win.")] = None,
    format: Annotated[str | None, _flag(help="mp4, gif or png, for files that vcore names.")] = None,
    overwrite: Annotated[bool | None, _flag("--overwrite", help="Replace existing files.")] = None,
    dry_run: Annotated[bool | None, _flag("--dry-run", help="Check everything and print the plan.")] = None,
) -> None:
    """Generate video. Settings that you leave out come from the checkpoint."""
    flags = {name: value for name, value in locals().items() if name not in ("words", "assignments", "config")}
    if words is not None and prompt is not None:
        raise VcoreError("the prompt was given twice, once with --prompt")
    values = gather(
        config, {**flags, "prompt": prompt if words is None else words, "stages": stages or None}, assignments or ()
    )
    if "prompt" in values and "prompts" in values:
        raise VcoreError("give a prompt or --prompts, not both")
    if not str(values.get("prompt", "")).strip() and "prompts" not in values:
        raise VcoreError('give a prompt, as in: vcore run "a red ball bouncing in the snow"')

    from vcore.cli.jobs import run_jobs

    run_jobs(values)
