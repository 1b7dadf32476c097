"""Compiles the Triton kernels for a card that need not be here, and prints their shared memory as JSON."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vcore_block_sparse import block_sparse_attention, dispatch, pool_tiles, tile_video, top_tiles

shared, launch = {}, JITFunction.run


def compile_only(kernel, *arguments, warmup, **keywords):
    shared[kernel.__name__] = launch(kernel, *arguments, warmup=True, **keywords).metadata.shared


driver = mock.Mock(**{"get_current_device.return_value": 0})
driver.get_current_target.return_value = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(driver)
JITFunction.run, dispatch.triton_obstacle = compile_only, lambda device: None

q = torch.zeros(1, 64, 2, 128, dtype=torch.bfloat16, requires_grad=True)
tiling = tile_video((4, 4, 4), (4, 4, 4), q.device)
coarse = pool_tiles(q, tiling, "triton")
mask = top_tiles(torch.zeros(1, 2, 1, 1), 1, "triton")
block_sparse_attention(q, q, q, tiling, mask, kernel="triton").sum().backward()
with torch.no_grad():
    block_sparse_attention(q, q, q, tiling, mask, coarse=coarse, gate=q, kernel="triton")
print(json.dumps(shared))
