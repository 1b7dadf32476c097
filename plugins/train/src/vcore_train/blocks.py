"""How a DiT's repeated blocks run in training: on weights made for the call, compiled, and recomputed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from vcore.attention import Attention, QKNorm, SelfAttention
from vcore_train.recomputation import Recomputation
from vcore_train.working import WorkingWeights


class _Attention(SelfAttention):
    """Attention stays outside the compiled graphs, so that one compilation serves every backend and sparsity."""

    mode: AbstractContextManager[Any] = nullcontext()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, attention: Attention, norm: QKNorm | None = None
    ) -> Tensor:
        if norm and torch.is_grad_enabled():  # Compiled, the norm and the rotation are one pass instead of four.
            (q, k), norm = norm(q, k), None
        return self._attend(q, k, v, hidden, attention, norm)

    @torch.compiler.disable
    def _attend(self, *inputs: Any) -> Tensor:
        with self.mode:
            return super().forward(*inputs)


def _keeping_attention(layer: _Attention) -> tuple[Any, Any]:
    """Contexts for the first pass and the second, which is given the results of the first's attention kernels.

    Those take two thirds of a block's time, and little memory.
    """

    def policy(context: Any, op: Any, *_: Any, **__: Any) -> bool:
        return "attention" in str(op)

    @contextmanager
    def within(mode: AbstractContextManager[Any]) -> Iterator[None]:
        layer.mode = mode
        try:
            yield
        finally:
            del layer.mode

    first, second = checkpoint.create_selective_checkpoint_contexts(policy)
    return within(first), within(second)


@functools.cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Each role, and each new shape until sizes turn symbolic, is a variant.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # A second pass must meet the variant that the first did, even if a more general one has been compiled since.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    # That fusion gives wrong gradients for modulated norms on long sequences (pytorch/pytorch#193061).
    return torch.compile(forward, options={"triton.mix_order_reduction": False})


def _take_over(
    blocks: Sequence[nn.Module], index: int, weights: WorkingWeights, compile: bool, recomputation: Recomputation
) -> None:
    block, count = blocks[index], len(blocks)
    plain, offloaded = type(block).forward, recomputation.offloaded
    layers: list[Any] = [layer for layer in block.modules() if type(layer) is SelfAttention]
    for layer in layers:
        layer.__class__ = _Attention
    selective = recomputation.mode == "selective" and len(layers) == 1
    contexts = functools.partial(_keeping_attention, layers[0]) if selective else checkpoint.noop_context_fn

    def forward(*inputs: Any, **keywords: Any) -> Any:
        passes = itertools.count()

        def run(*inputs: Any, **keywords: Any) -> Any:
            with weights.in_block(index, backwards=next(passes) > 0):
                return (_compiled(plain) if compile and torch.is_grad_enabled() else plain)(block, *inputs, **keywords)

        if not torch.is_grad_enabled():
            return run(*inputs, **keywords)
        if compile and inputs and isinstance(x := inputs[0], Tensor) and x.is_floating_point() and not x.requires_grad:
            inputs = x.detach().requires_grad_(), *inputs[1:]  # Or a LoRA's first block would be compiled apart.
        if recomputation.spares(index, count):
            with recomputation.sparing():
                return run(*inputs, **keywords)
        with offloaded.saving(inputs) if offloaded else nullcontext():
            return checkpoint.checkpoint(
                run, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=contexts, **keywords
            )

    block.forward = forward


def take_over(
    blocks: Sequence[nn.Module], weights: WorkingWeights, compile: bool, recomputation: Recomputation
) -> None:
    """Passes without gradients are neither compiled nor recomputed, and may take inference's fused kernels."""
    for index in range(len(blocks)):
        _take_over(blocks, index, weights, compile, recomputation)
