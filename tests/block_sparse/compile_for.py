"""Compiles the Triton kernels for a card that need not be here, and prints their shared memory as JSON."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vcore.attention import QKNorm
from vcore.layers import HeadNorm, PerHeadNorm
from vcore_block_sparse import block_sparse_attention, dispatch, pool_tiles, tile_video, top_tiles
from vcore_block_sparse.int8 import Int8Cache, dense_int8, quantised

shared, launch = {}, JITFunction.run


def compile_only(kernel, *arguments, warmup, **keywords):
    needed = launch(kernel, *arguments, warmup=True, **keywords).metadata.shared
    shared[kernel.__name__] = max(needed, shared.get(kernel.__name__, 0))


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
    dense_int8(q, q, q, kernel="triton")
    norm = QKNorm(HeadNorm(2, 128, 1e-6), HeadNorm(2, 128, 1e-6), torch.zeros(64, 64, 2))
    quantised(q, q, q, tiling, norm, "triton", with_means=True).attend(mask, coarse, q)
    layer = PerHeadNorm(2, 128, 1e-6, (96, 32))
    cache = Int8Cache(2, "triton")
    cache.attend(q, q, q, QKNorm(layer, layer, torch.zeros(64, 64, 2)), range(2), [range(1), range(1, 2)])
    norm.k.halves, norm.k.takes_angles = (128,), True
    with mock.patch.object(QKNorm, "keys", lambda self, k: k):
        quantised(q, q, q, norm=QKNorm(norm.q, norm.k, torch.zeros(64, 2, 64)), kernel="triton")
print(json.dumps(shared))
