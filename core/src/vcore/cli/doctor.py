"""`vcore doctor`."""

import platform
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from vcore._engine.registry import describe, make, registry
from vcore.cli.listing import clashes
from vcore.cli.terminal import show
from vcore.errors import VcoreError

if TYPE_CHECKING:
    from vcore.runtime import Runtime

_PACKAGES = ("torch", "triton", "transformers", "diffusers", "huggingface-hub", "av", "pillow", "pydantic")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _attention(name: str, runtime: "Runtime") -> str:
    import torch

    from vcore.attention import Attention, Case, Geometry, SelfAttention

    backend = make("attention backend", name, None)
    case = Case(Geometry((1, 4, 64), layers=1, heads=2, head_dim=128), runtime.device, runtime.dtype, steps=10)
    if why := backend.unsupported(case):
        return f"unavailable: {why}"
    layer = SelfAttention(0, 2, 128)
    layer.weights = backend.layer_weights(2, 128)
    q, k, v = torch.randn(3, 1, 256, 2, 128).to(runtime.device, runtime.dtype)
    with torch.no_grad(), runtime.current():
        out = layer.to(runtime.device, runtime.dtype)(q, k, v, v.flatten(2), Attention(backend, backend.plan(case), 9))
    if not out.isfinite().all():
        raise VcoreError("its output is not finite")
    return f"works, on {backend.kernel(case)}"


def _fused(runtime: "Runtime") -> str:
    import torch

    from vcore.layers import AddNorm, fuse
    from vcore.runtime import triton_obstacle

    if obstacle := triton_obstacle(runtime.device):
        return f"unavailable: {obstacle}"
    layer, x = AddNorm(128, 1e-6), torch.randn(1, 4, 128, device=runtime.device)
    with torch.no_grad(), runtime.current():
        expected = layer(x, x, None, x[:, :1], x[:, :1])[1]
        fuse(layer)
        torch.testing.assert_close(layer(x, x, None, x[:, :1], x[:, :1])[1], expected, atol=1e-4, rtol=1e-4)
    return "work, on Triton"


def _video() -> str:
    import numpy as np

    from vcore.media.write import write_video

    with tempfile.TemporaryDirectory() as folder:
        write_video(Path(folder, "test.mp4"), [np.zeros((2, 16, 16, 3), np.uint8)], {"num_frames": 2, "fps": 16})
    return "works"


def _model(name: str) -> str:
    registry().load("model", name)
    return "imports"


def doctor() -> None:
    """Show versions and devices, and try each kernel. Exits with 1 if something is broken."""
    broken = False

    def line(label: str, result: str | Callable[[], str]) -> None:
        nonlocal broken
        try:
            result = result if isinstance(result, str) else result()
        except Exception as error:
            broken, result = True, f"BROKEN: {describe(error)}"
        show(f"  {label:<20} {result}")

    show("Versions")
    line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        line(package, _version(package))

    show("Plugins")
    for plugin in registry().plugins:
        line(plugin.distribution, f"BROKEN: {plugin.error}" if plugin.error else plugin.version)
    for clash in clashes():
        line("clash", f"BROKEN: {clash}")
    for name in registry().claims("model"):
        line(f"model {name}", partial(_model, name))

    import torch

    from vcore.runtime import Runtime

    show("Devices")
    line("cpu", f"{torch.get_num_threads()} threads")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        line(f"cuda:{index}", f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    if not torch.cuda.is_available():
        built = torch.version.cuda
        line("cuda", f"no GPU, or no driver for CUDA {built}" if built else "this torch is built without CUDA")

    runtime = Runtime.choose()
    show(f"Kernels on {runtime.device}, {str(runtime.dtype).removeprefix('torch.')}")
    for name in registry().claims("attention backend"):
        line(f"attention {name}", partial(_attention, name, runtime))
    line("fused layers", partial(_fused, runtime))
    line("H.264 encoding", _video)
    if broken or clashes() or any(plugin.error for plugin in registry().plugins):
        raise typer.Exit(1)
