"""The CUDA kernels compile, which takes NVRTC but no GPU."""

import pytest
import torch

from vcore import hopper
from vcore.hopper import attention, compiler
from vcore_block_sparse.hopper_attention import recipe
from vcore_block_sparse.int8 import hopper_attention as int8
from vcore_block_sparse.int8 import rotate

RECIPES = {
    "dense": (attention.SOURCE, *hopper.attend_resources(128, 128), {"BLOCK": 128, "DIM": 128}),
    **{name: recipe(name, 64, 128) for name in ("forward", "queries", "keys")},
    **{f"int8 by {rows}": int8.recipe(rows) for rows in int8.SHAPES},
    "int8 on a cache": (int8.CACHE_SOURCE, *int8.recipe(192)[1:3], {**int8.recipe(192)[3], "MOST_PARTS": 64}),
    **{
        f"quantiser, {name}": (rotate.SOURCE, 256, 0, {**rotate.variant(None), "HEAD": 16, **dict.fromkeys(on, 1)})
        for name, on in {"plain": (), "by head": ("PER_HEAD", "ORDERED"), "by angles": ("ORDERED", "ANGLES")}.items()
    },
    "staggered": recipe("keys", 64, 128, 264),
}


@pytest.mark.skipif(compiler.nvrtc() is None, reason="needs the NVRTC library")
@pytest.mark.parametrize("name", RECIPES)
def test_a_kernel_compiles_once_and_is_then_read_from_the_cache(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VCORE_CACHE_DIR", str(tmp_path))
    source, threads, shared_bytes, constants = RECIPES[name]
    arguments = source, torch.bfloat16, {"THREADS": threads, "SHARED_BYTES": shared_bytes, **constants}
    cubin = hopper.compile_kernel(*arguments)
    assert cubin.startswith(b"\x7fELF") and source.stem.encode() in cubin
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert hopper.compile_kernel(*arguments) == cubin
