"""Compiles the kernels for a card that need not be here, and prints their shared memory as JSON."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vcore_quant import fp4_kernel, int8_kernel, kernel

capability, shared, launch = int(sys.argv[1]), {}, JITFunction.run


def compile_only(function, *arguments, warmup, **keywords):
    size = launch(function, *arguments, warmup=True, **keywords).metadata.shared
    shared[function.__name__] = max(size, shared.get(function.__name__, 0))


driver = mock.Mock(**{"get_current_device.return_value": 0})
driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
triton.runtime.driver.set_active(driver)
JITFunction.run = compile_only

x, table = torch.zeros(1, 2, 1536, dtype=torch.bfloat16), torch.zeros(1, 1, 1536)
for dtype, group in [(torch.float8_e4m3fn, 1), (torch.int8, 256)][capability < 89 :]:
    rows = kernel.quantise(x, True, dtype, group)
    kernel.gate(x, x, False, dtype, group), kernel.gate(x, x[..., :12], True, dtype, group)
    kernel.add_norm(x.float(), x, table, table, table, torch.zeros(2, dtype=torch.int32), 1e-6, dtype, group)
int8_kernel.product(*rows, torch.zeros(1536, 1536, dtype=torch.int8), table, x[0, 0], x.dtype)
if capability >= 89:
    fp4_kernel.quantise(x[0])
print(json.dumps(shared))
