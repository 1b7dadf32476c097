"""8-bit attention as a backend. Its kernels are those of the sparse backends, with every key visible."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vcore.attention import AttentionBackend, Call, Case, KVCache, QKNorm
from vcore.options import Options
from vcore.runtime import Runtime
from vcore_block_sparse import KernelChoice
from vcore_block_sparse.int8 import Int8Cache, dense_int8, fast_options, int8_kernel, int8_obstacle


class SageOptions(Options):
    kernel: KernelChoice = "auto"


class Sage(AttentionBackend):
    options_type = SageOptions
    options: SageOptions
    replaces = "dense"
    reads_hidden = False
    steady = in_rounds = in_8_bits = True

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        return {} if fast_options(runtime) else None

    def unsupported(self, case: Case) -> str | None:
        return int8_obstacle(case, self.options.kernel)

    def kernel(self, case: Case) -> str:
        return int8_kernel(case, self.options.kernel)

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        x = torch.zeros(1, 64, heads, head_dim, device=device, dtype=dtype)
        dense_int8(x, x, x, None, self.options.kernel)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        """There may be more keys than queries, as when a causal model takes a whole clip."""
        return dense_int8(q, k, v, None, self.options.kernel)

    def norm_and_attend(self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm, call: Call) -> Tensor:
        return dense_int8(q, k, v, norm, self.options.kernel)

    def kv_cache(self, frames: int) -> KVCache:
        return Int8Cache(frames, self.options.kernel)
