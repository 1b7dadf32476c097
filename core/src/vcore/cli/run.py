"""The flags of `vcore run`."""

import os
from typing import Annotated

import typer

from vcore.cli.config import flag, gather
from vcore.cli.records import SUFFIXES
from vcore.cli.startup import importing
from vcore.commands import Flags
from vcore.errors import VcoreError


def run(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="What to show.", show_default=False)
    ] = None,
    model: Flags.Model = None,
    output: Annotated[
        str | None, flag("-o", "--output", "--output-path", metavar="PATH", help="A video or a picture, or a folder.")
    ] = None,
    prompt: Annotated[str | None, flag("--prompt", help="The same as PROMPT.")] = None,
    prompts: Annotated[
        str | None, flag("--prompts", metavar="FILE", help="One video a row of a .txt, .csv, .json or .jsonl.")
    ] = None,
    image: Flags.Image = None,
    last_image: Annotated[str | None, flag(metavar="FILE", help="The last frame.")] = None,
    video: Annotated[str | None, flag(metavar="FILE", help="A clip to make anew, or VACE's control video.")] = None,
    strength: Annotated[float | None, flag(help="How much of --video to change, up to 1.")] = None,
    extend: Annotated[str | None, flag(metavar="CLIP", help="Go on from this clip's end, and write both.")] = None,
    then: Annotated[list[str] | None, flag(metavar="PROMPT", help="A further shot. Repeat for a long video.")] = None,
    mask: Annotated[str | None, flag(metavar="FILE", help="For VACE: white where --video is to change.")] = None,
    reference_images: Annotated[
        list[str] | None, flag("--reference-image", "--reference-images", metavar="FILE", help="For VACE: a subject.")
    ] = None,
    negative_prompt: Annotated[str | None, flag(help="What to steer away from.")] = None,
    seed: Annotated[list[int] | None, flag(help="Random if not given. Repeat for a video each.")] = None,
    height: Flags.Pixels = None,
    width: Flags.Pixels = None,
    num_frames: Flags.NumFrames = None,
    seconds: Annotated[float | None, flag(help="Or in seconds, to the nearest that the model makes.")] = None,
    fps: Annotated[float | None, flag(help="Playback rate.")] = None,
    steps: Flags.Steps = None,
    sampler: Annotated[str | None, flag(metavar="NAME", help="euler, unipc, dpm++, lcm; see `vcore plugins`.")] = None,
    sigmas: Annotated[str | None, flag(metavar="1,0.9,...", help="The noise level before each step.")] = None,
    guidance: Annotated[str | None, flag(metavar="NAME", help="cfg, cfg-zero-star, apg, skip-layer or nag.")] = None,
    guidance_scale: Annotated[str | None, flag(metavar="X|[X,...]", help="How strongly to follow the prompt.")] = None,
    guidance_scale_2: Annotated[float | None, flag(help="The same for a second expert.")] = None,
    boundary_ratio: Annotated[float | None, flag(help="The noise level below which that expert runs.")] = None,
    switch_step: Annotated[int | None, flag(help="Or the number of steps before it.")] = None,
    flow_shift: Flags.FlowShift = None,
    attention: Annotated[str | None, flag(metavar="NAME", help="Attention backend; see `vcore plugins`.")] = None,
    lora: Annotated[
        list[str] | None,
        flag("--lora", "--lora-path", metavar="FILE[:STRENGTH][@EXPERT]", help="A file or a hub id. Repeat to stack."),
    ] = None,
    allow_unmatched: Annotated[bool | None, flag("--allow-unmatched", help="Skip a LoRA's unmatched keys.")] = None,
    transformer: Annotated[str | None, flag(metavar="FILE", help="One safetensors file for the DiT's weights.")] = None,
    transformer_2: Annotated[str | None, flag(metavar="FILE", help="The same for a second expert.")] = None,
    text_encoder: Annotated[str | None, flag(metavar="FILE", help="One file for the text encoder's weights.")] = None,
    text_encoder_2: Annotated[str | None, flag(metavar="FILE", help="The same for a second one.")] = None,
    image_encoder: Annotated[str | None, flag(metavar="FILE", help="The same for CLIP's vision model.")] = None,
    vae: Annotated[str | None, flag(metavar="FILE", help="The same for the VAE.")] = None,
    audio_vae: Annotated[str | None, flag(metavar="FILE", help="The same for the sound's VAE.")] = None,
    models_dir: Annotated[str | None, flag(metavar="FOLDER", help="ComfyUI's models folder, to find files in.")] = None,
    variant: Annotated[str | None, flag(metavar="NAME", help="Of diffusers' weight files, such as fp16.")] = None,
    decoder: Annotated[str | None, flag(metavar="FILE", help="A tiny decoder, such as taew2_1.pth; lossy.")] = None,
    interpolator: Annotated[
        str | None, flag(metavar="FILE", help="An ONNX file such as RIFE, for more frames.")
    ] = None,
    upscaler: Annotated[str | None, flag(metavar="FILE", help="An ONNX file such as Real-ESRGAN.")] = None,
    max_memory: Flags.MaxMemory = None,
    placement: Annotated[str | None, flag(help="auto, resident, turns, streamed or sharded.")] = None,
    stages: Annotated[list[str] | None, flag("--stage", metavar="NAME", help="Add a plugin's stage.")] = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    kernels: Annotated[str | None, flag(help="auto, triton (fused layers) or torch.")] = None,
    fast: Annotated[bool | None, flag("--fast", help="The best low-bit options that the card has; lossy.")] = None,
    quantize: Annotated[str | None, flag(metavar="NAME", help="Low-bit weights, such as fp8; lossy.")] = None,
    cache: Annotated[str | None, flag(metavar="NAME", help="teacache or first-block, to skip steps; lossy.")] = None,
    teacache: Annotated[bool | None, flag("--teacache", help="Short for --cache teacache.")] = None,
    num_gpus: Flags.NumGpus = None,
    sp_size: Flags.SpSize = None,
    tp_size: Flags.TpSize = None,
    preset: Flags.Preset = None,
    assignments: Annotated[
        list[str] | None, flag("--set", metavar="NAME=VALUE", help="Any setting, such as model.vae_dtype=float32.")
    ] = None,
    config: Flags.Config = None,
    preview: Annotated[str | None, flag(metavar="FILE", help="A .png or a video to rewrite as the steps go.")] = None,
    preview_decoder: Annotated[str | None, flag(metavar="FILE", help="A tiny decoder, to make it quicker.")] = None,
    format: Annotated[str | None, flag(help="mp4, webm, mov, gif, webp, or png for a folder of frames.")] = None,
    crf: Annotated[int | None, flag(help="Quality of an .mp4 or .webm; lower is better and larger.")] = None,
    bit_depth: Annotated[int | None, flag(help="8, or 10 for an .mp4 or .mov.")] = None,
    json: Annotated[bool | None, flag("--json", help="Print a line of JSON for each video.")] = None,
    overwrite: Annotated[bool | None, flag("--overwrite", help="Replace existing files.")] = None,
    dry_run: Annotated[bool | None, flag("--dry-run", help="Check everything and print the plan.")] = None,
) -> None:
    """Generate video. Settings that you leave out come from the checkpoint.

    A model's or a stage's own settings and inputs are flags too, such as --true-cfg-scale.
    """
    flags = {name: value for name, value in locals().items() if name not in ("words", "assignments", "config")}
    if words and prompt is not None:
        raise VcoreError("the prompt was given twice, once with --prompt")
    if words and len(words) > 1:
        raise VcoreError(f'put the prompt in quotes, as in: vcore run "{" ".join(words)}". For several, use --prompts')
    if words and words[0].lower().endswith(SUFFIXES) and os.path.lexists(words[0]):
        raise VcoreError(f"{words[0]} is a file. To read prompts from it, use --prompts")
    flags["prompt"] = words[0] if words else prompt
    flags |= {"stages.interpolate.file": flags.pop("interpolator"), "stages.upscale.file": flags.pop("upscaler")}
    values = gather(config or (), flags, assignments or ())
    if values.get("prompt") and values.get("prompts"):
        raise VcoreError("give a prompt or --prompts, not both")
    if not str(values.get("prompt") or "").strip() and not any(map(values.get, ("prompts", "image", "actions"))):
        raise VcoreError('give a prompt, as in: vcore run "a red ball bouncing in the snow"')

    with importing():
        from vcore.cli.jobs import run_jobs

    run_jobs(values)
