import json

import numpy as np
import torch
from PIL import Image

from vcore.layers import fuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter gets bfloat16 products wrong.
KERNEL_DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]
SMALL = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2, "seed": 0}
SMALL_FLAGS = ["--height", 32, "--width", 48, "--num-frames", 5, "--steps", 2, "--device", "cpu"]


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def error(actual, expected):
    """Relative L2."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def levels_apart(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second.astype(int)).max()


def picture(height=40, width=60):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def assert_fused_matches(layer, *inputs, **keywords):
    with torch.no_grad():
        expected = layer(*inputs, **keywords)
        fuse(layer)
        assert layer.on_kernel
        actual = layer(*inputs, **keywords)
        fuse(layer, False)
    for ours, theirs in zip(*((x if isinstance(x, tuple) else (x,)) for x in (actual, expected)), strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) < max(torch.finfo(ours.dtype).eps, 2e-6)
