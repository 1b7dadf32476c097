"""How a DiT's repeated blocks run in training: on weights made for the call, compiled, and recomputed."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from vcore.attention import SelfAttention

Slot = tuple[nn.Module, str, str]
"""A parameter's module, its name there, and its name in the DiT."""
Derive = Callable[[str, Tensor], Tensor]
"""From a parameter's name and value to the tensor that is computed with."""


def slots_of(modules: Mapping[str, nn.Module]) -> list[Slot]:
    return [
        (module, name, f"{prefix}.{name}".lstrip("."))
        for prefix, module in modules.items()
        for name, _ in module.named_parameters(recurse=False)
    ]


@contextmanager
def derived(slots: Sequence[Slot], derive: Derive) -> Iterator[None]:
    """Stand derived tensors in for parameters. Gradients flow back through `derive`."""
    own: list[Any] = [module._parameters[name] for module, name, _ in slots]
    try:
        for (module, name, whole), parameter in zip(slots, own, strict=True):
            module._parameters[name] = derive(whole, parameter)  # type: ignore[assignment]
        yield
    finally:
        for (module, name, _), parameter in zip(slots, own, strict=True):
            module._parameters[name] = parameter


class _Attention(SelfAttention):
    """Attention stays outside the compiled graphs, so that one compilation serves every backend and sparsity."""

    mode: AbstractContextManager[Any] = nullcontext()

    @torch.compiler.disable
    def forward(self, *inputs: Any) -> Tensor:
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


def take_over(block: nn.Module, prefix: str, derive: Derive, compile: bool, checkpointing: str) -> None:
    """Passes without gradients are neither compiled nor recomputed, and may take inference's fused kernels."""
    slots, plain = slots_of(dict(block.named_modules(prefix=prefix))), type(block).forward
    layers: list[Any] = [layer for layer in block.modules() if type(layer) is SelfAttention]
    for layer in layers:
        layer.__class__ = _Attention
    selective = checkpointing == "selective" and len(layers) == 1
    contexts = functools.partial(_keeping_attention, layers[0]) if selective else checkpoint.noop_context_fn

    def run(*inputs: Any, **keywords: Any) -> Any:
        with derived(slots, derive):
            return (_compiled(plain) if compile and torch.is_grad_enabled() else plain)(block, *inputs, **keywords)

    def forward(*inputs: Any, **keywords: Any) -> Any:
        if checkpointing == "none" or not torch.is_grad_enabled():
            return run(*inputs, **keywords)
        on_host = torch.autograd.graph.save_on_cpu(pin_memory=True) if checkpointing == "offload" else nullcontext()
        with on_host:
            return checkpoint.checkpoint(
                run, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=contexts, **keywords
            )

    block.forward = forward
