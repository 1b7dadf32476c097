import subprocess
import sys

import pytest
import torch

from tests.block_sparse.oracle import masked_attention, random_inputs
from tests.helpers import error
from vcore import hopper
from vcore.dense import dense_attention
from vcore.hopper import attention


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("queries", "keys", "size"),
    [(1, 1, 1), (128, 128, 1), (129, 129, 1), (1000, 1000, 30), (130, 1000, 1), (900, 256, 1), (300, 1, 1)],
)
def test_it_is_as_exact_as_pytorchs_kernel_for_any_length_and_size_of_logits(dtype, queries, keys, size, monkeypatch):
    q, k, v = random_inputs(3, (2, 1000, 3, 128), dtype)
    q, k, v, calls, kernel = q[:, :queries] * size, k[:, :keys], v[:, :keys], [], attention.dense
    monkeypatch.setattr(attention, "dense", lambda *inputs: calls.append(1) or kernel(*inputs))
    exact = masked_attention(q.double(), k.double(), v.double(), torch.ones(1, dtype=torch.bool))
    ours, theirs = (error(dense_attention(q, k, v, choice), exact) for choice in ("auto", "torch"))
    assert ours <= 2 * theirs + 1e-6
    assert dense_attention(q.requires_grad_(), k, v).requires_grad
    assert len(calls) == hopper.available(q.device)


@pytest.mark.gpu
def test_other_code_keeps_the_kernel_that_pytorch_would_choose():
    def choice(before):
        program = "import torch, vcore.dense; x = torch.ones(1, 64, 64, 64, device='cuda').bfloat16(); "
        return subprocess.check_output(
            [sys.executable, "-c", f"{program}{before}; print(torch._fused_sdp_choice(x, x, x))"]
        )

    assert choice("vcore.dense.dense_attention(x, x, x)") == choice("pass")
