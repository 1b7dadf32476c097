"""`vcore serve`, `vcore worker` and `vcore comfyui`."""

import json
import os
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from vcore.commands import Flags, flag, gather, show
from vcore.errors import VcoreError
from vcore.files import atomic_folder, user_path
from vcore_serve.settings import Settings

Models = Annotated[
    list[str] | None, flag("-m", "--model", metavar="[NAME=]MODEL", help="Hub id, folder or name. Repeat for several.")
]
Data = Annotated[
    Path | None, flag(metavar="FOLDER", help="For jobs and videos; ~/.local/share/vcore/serve by default.")
]
Database = Annotated[str | None, flag(metavar="URL", help="postgresql://..., or set VCORE_DATABASE; else SQLite.")]
Storage = Annotated[str | None, flag(metavar="FOLDER|URL", help="For videos: a shared folder or an fsspec URL.")]
Loras = Annotated[Path | None, flag(metavar="FOLDER", help="The LoRAs that clients may name.")]
Fast = Annotated[bool | None, flag("--fast", help="The best low-bit options that the card has; lossy.")]
PreviewDecoder = Annotated[Path | None, flag(metavar="FILE", help="A tiny decoder, for sharper previews.")]
Timeout = Annotated[float | None, flag(metavar="SECONDS", help="When a silent worker counts as lost; 30 by default.")]


def _settings(given: dict[str, Any]) -> Settings:
    flags = {name: given.pop(name) for name in ("device", "dtype", "fast", "max_memory", "preset")}
    values = gather(given.pop("config") or (), flags, given.pop("assignments") or ())
    values = {name: value for name, value in values.items() if value is not None}
    configured, gpus = values.pop("model", None), values.pop("num_gpus", None)
    given["models"] = given["models"] or ([configured] if configured else [])
    given["num_gpus"] = gpus if given["num_gpus"] is None else given["num_gpus"]
    given["database"] = given["database"] or os.environ.get("VCORE_DATABASE") or None
    return Settings.of(**given, values=values)


def serve(
    models: Models = None,
    host: Annotated[str | None, flag(help="127.0.0.1 by default. Any other address needs an API key.")] = None,
    port: Annotated[int | None, flag(help="8000 by default; 0 takes a free one.")] = None,
    api_key: Annotated[str | None, flag(metavar="KEY", help="What clients must send; or set VCORE_API_KEY.")] = None,
    data: Data = None,
    database: Database = None,
    storage: Storage = None,
    no_worker: Annotated[bool, flag("--no-worker", help="Leave all jobs to `vcore worker`.")] = False,
    worker_timeout: Timeout = None,
    loras: Loras = None,
    preview_decoder: PreviewDecoder = None,
    max_upload: Annotated[str | None, flag(metavar="SIZE", help="Of one request; 100MiB by default.")] = None,
    max_pixels: Annotated[int | None, flag(help="Frames x height x width; 268435456 by default.")] = None,
    max_queue: Annotated[int | None, flag(help="Unfinished jobs; 1000 by default.")] = None,
    max_disk: Annotated[str | None, flag(metavar="SIZE", help="Of videos and inputs; 100GiB by default.")] = None,
    expire_hours: Annotated[float | None, flag(help="Delete videos this old. By default they are kept.")] = None,
    preset: Flags.Preset = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    fast: Fast = None,
    max_memory: Flags.MaxMemory = None,
    num_gpus: Flags.NumGpus = None,
    assignments: Flags.Assignments = None,
    config: Flags.Config = None,
) -> None:
    """Serve OpenAI's video API at /v1, and a studio page at /. Without -m, the demo is served."""
    given = dict(locals())
    given |= {"worker": not given.pop("no_worker"), "api_key": api_key or os.environ.get("VCORE_API_KEY") or None}
    settings = _settings(given)

    from vcore_serve.server import run_server

    run_server(settings)


def worker(
    models: Models = None,
    data: Data = None,
    database: Database = None,
    storage: Storage = None,
    worker_timeout: Timeout = None,
    loras: Loras = None,
    preview_decoder: PreviewDecoder = None,
    preset: Flags.Preset = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    fast: Fast = None,
    max_memory: Flags.MaxMemory = None,
    num_gpus: Flags.NumGpus = None,
    assignments: Flags.Assignments = None,
    config: Flags.Config = None,
) -> None:
    """Take the jobs of a server that has the same --database and --storage, or on its machine the same --data."""
    given = dict(locals())
    from vcore_serve import supervisor

    if supervisor.ORDERS in os.environ:
        supervisor.obey(**json.loads(os.environ[supervisor.ORDERS]))
    else:
        supervisor.run_worker(_settings(given))


def comfyui(
    folder: Annotated[Path, typer.Argument(help="ComfyUI's folder, which holds custom_nodes.", show_default=False)],
    overwrite: Annotated[bool, flag("--overwrite", help="Replace nodes that were installed before.")] = False,
) -> None:
    """Install the nodes that talk to `vcore serve`. They need no vcore in ComfyUI's Python."""
    if not (nodes := user_path(folder) / "custom_nodes").is_dir():
        raise VcoreError(f"{folder} has no folder custom_nodes. Name the folder that holds ComfyUI's main.py")
    source = Path(__file__).with_name("comfyui")
    ours = [*(path.name for path in source.iterdir()), "__pycache__"]
    with atomic_folder(nodes / "vcore", overwrite, ours) as partial:
        shutil.copytree(source, partial, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    show(f"installed the nodes in {nodes / 'vcore'}. Restart ComfyUI to see them")
