"""Every attention kernel, forward and backward, on ragged grids with padded text. It is there for compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python tests/block_sparse/ragged.py
"""

import torch

from vcore.dense import dense_attention
from vcore_attn_sta import sliding_tile_attention
from vcore_attn_vsa import video_sparse_attention

GRID = (7, 9, 11)

for kernel in ("auto", "triton"):
    q, k, v, gate = (torch.randn(2, 7 * 9 * 11 + 21, 2, 128).cuda().bfloat16().requires_grad_() for _ in range(4))
    for training in (False, True):
        with torch.set_grad_enabled(training):
            out = video_sparse_attention(q, k, v, GRID, 0.6, gate, text_length=13, kernel=kernel)
            out = out + sliding_tile_attention(q, k, v, GRID, [(1, 1, 1), (1, 3, 3)], text_length=13, kernel=kernel)
            out = out + dense_attention(q, k, v)
    out.sum().backward()
    print(kernel, "finite:", all(bool(x.isfinite().all()) for x in (out, q.grad, k.grad, v.grad, gate.grad)))
