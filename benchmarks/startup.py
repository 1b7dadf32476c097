"""Whole `vcore run` processes on the full-size folder: beside a diffusers script, what compiling costs, and memory."""

import sys
from collections.abc import Iterator

from benchmarks.harness import GIB, Bench, Row, run_process

SCRIPT = """
import sys, torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import encode_video

vae = AutoencoderKLWan.from_pretrained(sys.argv[1], subfolder="vae", torch_dtype=torch.float32)
pipe = WanPipeline.from_pretrained(sys.argv[1], vae=vae, torch_dtype=torch.bfloat16).to("cuda")
frames = pipe("a fox", height=480, width=832, num_frames=81, num_inference_steps=1).frames[0]
encode_video(frames, fps=16, output_path=sys.argv[2])
"""
"""As in diffusers' own example."""


def measure(bench: Bench) -> Iterator[Row]:
    cache = bench.scratch / "kernel-cache"
    environment = {"TRITON_CACHE_DIR": str(cache / "triton"), "VCORE_CACHE_DIR": str(cache / "vcore")}
    command = [sys.executable, "-m", "vcore", "run", "a fox", "-m", bench.checkpoint, "-o", bench.scratch]

    def run(kernels: str, *flags: object) -> tuple[float, float]:
        return run_process([*command, "--seed", 0, "--steps", 1, "--kernels", kernels, *flags], environment)

    def cached() -> dict[object, int]:
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*") if path.suffix in (".cubin", ".so")}

    run("auto", "--num-frames", 1)  # Also brings the libraries and the weights into the page cache for what follows.
    yield Row("Files compiled for one step of one frame", "", len(cached()), limit=0)
    uncompiled, _ = run("torch")
    cold, memory = run("auto")
    compiled = cached()
    warm, _ = run("auto")
    yield Row("One step to an MP4, empty kernel cache, beside `--kernels torch`", "s", cold, uncompiled, target=1)
    yield Row("The same, second run", "s", warm, uncompiled, target=1)
    peer = min(
        run_process([sys.executable, "-c", SCRIPT, bench.checkpoint, bench.scratch / "peer.mp4"])[0] for _ in "12"
    )
    yield Row("That second run, beside a diffusers script", "s", warm, peer, target=2)
    again = len(cached().items() - compiled.items())
    yield Row(f"Files compiled by the second run (the first: {len(compiled)})", "", again, limit=0)
    shard = max(path.stat().st_size for path in bench.checkpoint.rglob("*.safetensors")) / GIB
    yield Row("Peak host memory of the whole run", "GiB", memory, limit=shard + 4)
