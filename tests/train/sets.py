"""Clips to prepare, and imitations of FastVideo's sets."""

import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import vcore
from vcore_train.data.dataset import Dataset

SIZE_FLAGS = ["--height", 32, "--width", 48, "--num-frames", 5, "--fps", 16, "--device", "cpu"]


def noise(frames=5, height=32, width=48, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), np.uint8)


def numbered(frames, height=32, width=48):
    """Frame k is a grey of the level k."""
    return np.broadcast_to(np.arange(frames, dtype=np.uint8)[:, None, None, None], (frames, height, width, 3))


def write_clip(path, frames, fps=16, times=None, codec="ffv1", pixels="bgr0", form=None, change=None):
    """Lossless by default. `times` are in milliseconds, and `change` may alter the stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format=form) as container:
        stream = container.add_stream(codec, Fraction(fps))
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if change:
            change(stream)
        for number, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_folder(folder, count=2, frames=5):
    for number in range(count):
        write_clip(folder / f"{number}.mkv", noise(frames, seed=number))
        (folder / f"{number}.txt").write_text("a red ball" + " bouncing" * (number % 3) + "\n")
    return folder


def open_set(model, *paths):
    pipe = vcore.Pipeline(model, device="cpu")
    return Dataset(paths, pipe.model.trainable(), pipe.runtime)


def skipped(folder):
    return {row["input"]: row["reason"] for row in map(json.loads, (folder / "skipped.jsonl").read_text().splitlines())}


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def fastvideo_row(seed=0, **changes):
    """For the tiny Wan, with the width and height swapped as FastVideo's are. An array of None is an absent tensor."""
    tensors = {"vae_latent": floats(4, 2, 4, 6, seed=seed), "text_embedding": floats(3, 24, seed=seed)}
    labels = {
        "id": f"clip{seed}",
        "caption": f"caption {seed}",
        "width": 32,
        "height": 48,
        "num_frames": 2,
        "fps": 16.0,
    }
    row = {}
    for name, value in (labels | tensors | changes).items():
        if isinstance(value, np.ndarray):
            row |= {f"{name}_bytes": value.tobytes(), f"{name}_shape": value.shape, f"{name}_dtype": value.dtype.name}
        elif value is None:
            row |= {f"{name}_bytes": b"", f"{name}_shape": [], f"{name}_dtype": ""}
        else:
            row[name] = value
    return row


def write_rows(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **{"compression": "zstd", **options})
    return path
