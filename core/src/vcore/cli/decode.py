"""`vcore decode`."""

from typing import Annotated

import typer

from vcore.cli.config import flag, gather
from vcore.cli.terminal import say, show
from vcore.commands import Flags
from vcore.errors import VcoreError
from vcore.files import user_path

_SETTINGS = {"model", "model_options", "device", "dtype", "max_memory", "kernels", "stages", "fps", "decoder"}
_SETTINGS |= {"vae", "audio_vae", "variant", "models_dir"}


def decode(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A .latents.safetensors file.")],
    output: Annotated[str | None, flag("-o", "--output", metavar="FILE", help="Beside FILE by default.")] = None,
    model: Annotated[str | None, flag("-m", "--model", help="By default the one that made the latents.")] = None,
    decoder: Annotated[str | None, flag(metavar="FILE", help="A tiny decoder, such as taew2_1.pth; lossy.")] = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    max_memory: Flags.MaxMemory = None,
    assignments: Annotated[
        list[str] | None, flag("--set", metavar="NAME=VALUE", help="Such as model.vae_dtype=float32.")
    ] = None,
    overwrite: Flags.Overwrite = False,
) -> None:
    """Make the video from latents that a run saved when it could not decode them. Only the decoder is loaded."""
    from vcore._engine.latents import SUFFIX, read_latents
    from vcore._engine.registry import registry
    from vcore.cli.progress import showing_progress
    from vcore.cli.rerun import find_files, marked
    from vcore.cli.setup import make_pipeline

    source = user_path(file)
    saved = read_latents(source)
    flags = {"model": model, "decoder": decoder, "device": device, "dtype": dtype, "max_memory": max_memory}
    values = gather((), flags, assignments or ())
    if unused := values.keys() - _SETTINGS:
        raise VcoreError(f"{', '.join(sorted(unused))} cannot change latents that are finished")
    if "model" not in values:
        say(f"decoding with {saved.source}")
    if isinstance(own := saved.settings.get("model_options"), dict):
        values["model_options"] = own | values.get("model_options", {})
    installed = registry().claims("stage")
    stages = saved.settings.get("stages", {})
    values.setdefault("stages", {name: marked(stages.get(name, {}), 1) for name in saved.later if name in installed})
    for name in ("decoder", "vae", "audio_vae", "variant"):
        values.setdefault(name, marked(saved.settings.get(name)))
    values = find_files(values, source)
    pipe, settings = make_pipeline({"model": saved.source, **values})
    with showing_progress("load") as callback:
        stream = pipe.decode(source, callback=callback, **settings)
        suffix = ".png" if stream.settings["num_frames"] == 1 else ".mp4"
        path = user_path(output) if output else source.with_name(source.name.removesuffix(SUFFIX) + suffix)
        stream.save(path, overwrite=overwrite)
    show(str(path))
