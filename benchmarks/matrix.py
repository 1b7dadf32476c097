"""Matrix-Game 2.0's base model, 3 steps, 352 x 640: from keys to uint8 frames on the host, as an endless stream."""

import itertools
import json
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from PIL import Image

import vcore
from benchmarks import full_size
from benchmarks.harness import GIB, Bench, Row
from benchmarks.random_wan import DIT
from vcore_demo import FOLDER

CLIP = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
CONFIGS = {
    "transformer": {**DIT, "in_channels": 36, "local_attn_size": 6},
    "image_encoder": {**CLIP, "patch_size": 14, "hidden_act": "gelu"},
    "vae": full_size.WAN_VAE,
}
SIZE = {"height": 352, "width": 640}
FRAMES, BLOCK, PUBLISHED = 10_000, 12, 25
# The picture's grey frames are encoded until about here.
SETTLED = 11


@dataclass(frozen=True)
class Block:
    """The seconds from sending its keys to its first and its last frame, and the GiB in use afterwards."""

    first: float
    last: float
    device: float
    host: float


def checkpoint(folder: Path) -> Path:
    shutil.copytree(FOLDER / "vae", folder / "vae")
    for part in ("transformer", "image_encoder"):
        (folder / part).mkdir()
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "MatrixGame2CausalDMDPipeline"}))
    return full_size.enlarge(folder, CONFIGS)


def play(pipe: vcore.Pipeline, blocks: int, pause: float = 0) -> list[Block]:
    played, process = [], psutil.Process()
    with pipe.stream(image=Image.effect_noise((640, 352), 64), seed=0, endless=True, **SIZE) as stream:
        for number in range(blocks):
            time.sleep(pause)
            start = time.perf_counter()
            stream.send(keys=["wasd"[number % 4]], mouse=(0, 0.1))
            arrivals = [time.perf_counter() - start for _ in itertools.islice(stream, 3)]
            played.append(
                Block(arrivals[0], arrivals[-1], torch.cuda.memory_reserved() / GIB, process.memory_info().rss / GIB)
            )
    return played


def rate(blocks: list[Block]) -> float:
    return BLOCK / statistics.mean(block.last for block in blocks)


def delay(blocks: list[Block]) -> float:
    return 1000 * statistics.median(block.first for block in blocks)


def measure(bench: Bench) -> Iterator[Row]:
    with vcore.load(folder := checkpoint(bench.scratch / "matrix")) as pipe:
        play(pipe, 3)
        blocks = play(pipe, -(-FRAMES // BLOCK))
        early, late, settled = blocks[6:11], blocks[-5:], blocks[SETTLED:]
        yield Row("Frames a second, beside the publisher's", "", exact := rate(settled), PUBLISHED, 3, None, True)
        yield Row("From a block's keys to its first frame", "ms", delay(settled), limit=150)
        yield Row("The slowest of those", "ms", 1000 * max(block.first for block in settled))
        yield Row("From the picture to the first frame", "ms", 1000 * blocks[0].first)
        yield Row(
            f"Frames a second at frame {FRAMES:,}, beside frame 100", "", rate(late), rate(early), 0.95, None, True
        )
        yield Row("GPU memory reserved then, beside frame 100", "GiB", late[-1].device, early[2].device, 0.99)
        yield Row("Host memory then, beside frame 100", "GiB", late[-1].host, early[2].host, 0.97)
        yield Row("From keys to frame, paced for playback", "ms", delay(play(pipe, 10, pause=0.35)[3:]), limit=150)
    with vcore.load(folder, fast=True) as pipe:
        settled = play(pipe, SETTLED + 15)[SETTLED:]
        yield Row("Frames a second with --fast, beside exact", "", rate(settled), exact, higher_is_better=True)
        yield Row("From keys to frame with --fast", "ms", delay(settled))
