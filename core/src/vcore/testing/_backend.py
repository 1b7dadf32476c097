"""Compares an attention backend with a reference that knows nothing of its plan."""

import copy
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vcore.attention import AttentionBackend, Call, Case, Geometry, Plan
from vcore.testing._common import Settings, component, distance, doing, require

Reference = Callable[[Tensor, Tensor, Tensor, Call], Tensor]
Mask = Callable[[Tensor, Tensor, Call], Tensor]

GRIDS = ((5, 6, 7), (1, 3, 5), (9, 5, 3), (4, 8, 8))


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """Attention from its definition, on [batch, tokens, heads, head_dim].

    `visible` is boolean and broadcasts to [batch, heads, queries, keys].
    """
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    if visible is not None:
        logits = logits.masked_fill(~visible.to(q.device), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v)


def check_backend(
    backend: str | type[AttentionBackend],
    options: Settings = None,
    *,
    mask: Mask | None = None,
    reference: Reference | None = None,
    grids: Iterable[tuple[int, int, int]] = GRIDS,
    text_lengths: Sequence[int] = (0, 5),
    steps: int = 3,
    layers: int = 3,
    heads: int = 3,
    head_dim: int | None = None,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    tolerance: float | None = None,
) -> None:
    """Check a backend's outputs and gradients on every grid and text length that it says it supports.

    They must match `reference(q, k, v, call)`, or attention under the boolean `mask(q, k, call)`, which broadcasts to
    [batch, heads, queries, keys]; with neither, dense attention. Both get float32 [batch, tokens, heads, head_dim]
    with every head, the video tokens in raster order and then the text, and `call.plan.case.geometry` has the grid.
    Without `head_dim`, heads have 64 channels, and on the first grid 128 too.
    `tolerance` bounds the relative L2 error, and by default follows from `dtype`.
    """
    if mask and reference:
        raise TypeError("give either `mask` or `reference`")
    if min(steps, layers, heads) < 1:
        raise ValueError("`steps`, `layers` and `heads` must be at least 1")
    title, made = component("attention backend", backend, options)
    # Only its signature is tried, since it is written for a GPU. There its errors go unreported.
    with doing(f"{title}: `warm_up` must take heads, head_dim, device and dtype"):
        inspect.signature(made.warm_up).bind(heads, head_dim or 64, device, dtype)
    expect = reference or (lambda q, k, v, call: masked_attention(q, k, v, mask(q, k, call) if mask else None))
    limit = max(4 * torch.finfo(dtype).eps, 1e-4) if tolerance is None else tolerance
    plans, refusals, sizes = [], set(), [(grid, head_dim or 64) for grid in grids]
    if head_dim is None:  # One size alone would pass a scale that is a constant.
        sizes += [(grid, 128) for grid, _ in sizes[:1]]
    # All plans come first, as in a pipeline with several, which exposes a backend that keeps the latest on itself.
    for (grid, width), text, needs_grad in itertools.product(sizes, text_lengths, (False, True)):
        geometry = Geometry(grid, layers, heads, width, text_length=text)
        case = Case(geometry, torch.device(device), dtype, steps, needs_grad)
        with doing(f"{title}, planning {_describe(case)}"):
            if why := made.unsupported(case):
                refusals.add(why)
            else:
                plans.append(_plan(made, case))
    advice = "Pass `grids`, `steps`, `layers`, `heads`, `head_dim`, `device` or `dtype` that it does"
    require(plans, f"{title} supports none of the cases: {'; '.join(sorted(refusals))}. {advice}")
    # Backends often keep early steps and layers dense, so most calls are at the last step.
    last = [layers - 1]
    passes = (0, last, 2), (steps // 2, [0], 2), (steps - 1, list(range(layers)), 2), (steps - 1, last, 1)
    for plan, (step, numbers, batch) in itertools.product(plans, passes):
        negative = batch == 1 and not plan.case.needs_grad
        where = (
            f"{title}, on {_describe(plan.case)}, in a batch of {batch}{' with `call.negative`' if negative else ''}"
        )
        states: tuple[dict[Any, Any], ...] = {}, {}, {}
        for layer in numbers:
            with doing(f"{where}, at step {step} and layer {layer}"):
                _compare(
                    made, [Call(plan, step, layer, None, None, 0, s, negative) for s in states], batch, expect, limit
                )
    if dtype == torch.float32:
        with doing(f"{title}, in bfloat16, which `unsupported` may refuse"):
            _check_dtype(made, dataclasses.replace(plans[0].case, dtype=torch.bfloat16, needs_grad=False))


def _describe(case: Case) -> str:
    geometry = case.geometry
    return f"the grid {geometry.grid} with {geometry.text_length} text tokens and heads of {geometry.head_dim}"


def _plan(backend: AttentionBackend, case: Case) -> Plan:
    name, plan, tokens = backend.kernel(case), backend.plan(case), math.prod(case.geometry.grid)
    require(name and isinstance(name, str), f"`kernel` must return the kernel's name, not {name!r}")
    require(isinstance(plan, Plan) and plan.case == case, "`plan` must return a Plan that holds the case it was given")
    require(
        plan.order is None or sorted(plan.order.tolist()) == list(range(tokens)),
        f"the plan's `order` must hold each of the {tokens} video tokens once, and no padding or text",
    )
    return plan


def _attend(backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor, call: Call, heads: slice) -> Tensor:
    """Call the backend as a DiT does, from raster order and back. Given only some `heads`, as one rank of many does."""
    plan, hidden, weights, extra = call.plan, call.hidden, call.weights, None
    order = torch.arange(q.shape[1], device=q.device)
    if plan.order is not None:
        order[: len(plan.order)] = plan.order
    if hidden is not None:
        hidden = hidden[:, order]
        extra = None if weights is None else backend.per_token(hidden, weights)
    extra = None if extra is None else extra.to(q.dtype).view(q.shape)[:, :, heads]
    # Slices of one tensor, as a fused projection gives them.
    packed = torch.stack([q, k, v], 2)[:, order][:, :, :, heads]
    before, hidden = packed.detach().clone(), hidden if backend.reads_hidden or not heads.start else None
    call = dataclasses.replace(call, hidden=hidden, head_offset=heads.start, per_token=extra)
    out = backend.attend(packed[:, :, 0], packed[:, :, 1], packed[:, :, 2], call)
    require(torch.equal(packed, before), "`attend` changed q, k or v in place; work on a copy")
    found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (out, before[:, :, 0]))
    require(found == wanted, f"`attend` must return {wanted}, as q is, and returned {found}")
    return out[:, order.argsort()]


@torch.no_grad()
def _check_dtype(backend: AttentionBackend, case: Case) -> None:
    """The values are not compared: rounding may rightly change what a backend selects."""
    if not backend.unsupported(case):
        geometry = case.geometry
        shape = 1, math.prod(geometry.grid) + geometry.text_length, geometry.heads, geometry.head_dim
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(case.device, case.dtype)
        weights = backend.layer_weights(geometry.heads, geometry.head_dim)
        hidden, weights = (None, None) if weights is None else (x.flatten(2), weights.to(x))
        call = Call(_plan(backend, case), case.steps - 1, geometry.layers - 1, hidden, weights, 0, {})
        _attend(backend, x, x, x, call, slice(0, geometry.heads))


@torch.no_grad()
def _cause(
    backend: AttentionBackend, arguments: tuple[Tensor, Tensor, Tensor, Call], expected: Tensor, limit: float
) -> str:
    """Why an output is wrong, judged by what makes it right."""
    (q, k, v, call), heads = arguments, slice(0, expected.shape[2])
    alone = _attend(backend, q, k, v, dataclasses.replace(call, state={}), heads)
    if distance(alone, expected) <= limit:
        return "It is right with an empty `call.state`, which all layers share. Key its entries by `call.layer`"
    raster = backend.attend(q, k, v, dataclasses.replace(call, state={})) if call.weights is None else alone
    if min(distance(raster, expected), distance(alone.sort(1).values, expected.sort(1).values)) <= limit:
        return "`attend` takes and returns the video tokens in the order of `call.plan`, and then the text"
    return (
        "Look at which keys each query sees, the text included, and at the scale, 1 / sqrt(head_dim). "
        "Without `mask` or `reference`, the reference is dense attention"
    )


def _compare(backend: AttentionBackend, calls: list[Call], batch: int, expect: Reference, limit: float) -> None:
    """The calls differ in their state alone: the backend's, the reference's, and that of a rank with some heads."""
    call, reference_call, rank_call = calls
    case, generator = call.plan.case, torch.Generator().manual_seed(call.layer)
    geometry, heads = case.geometry, case.geometry.heads

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(case.device, case.dtype)

    shape = batch, math.prod(geometry.grid) + geometry.text_length, heads, geometry.head_dim
    weights = backend.layer_weights(heads, geometry.head_dim)
    ours = {name: draw(*shape) for name in "qkv"}
    if weights is not None:
        ours["hidden"] = draw(*shape).flatten(2)
        for parameter in weights.to(case.device, case.dtype).parameters():  # New ones are often zero, and hide much.
            parameter.data = draw(*parameter.shape) / math.sqrt(parameter.shape[-1] if parameter.ndim else 1)
    exact = {name: x.float().clone().requires_grad_() for name, x in ours.items()}
    exact_weights = None if weights is None else copy.deepcopy(weights).float()

    def arguments(
        inputs: dict[str, Tensor], weights: nn.Module | None, call: Call
    ) -> tuple[Tensor, Tensor, Tensor, Call]:
        hidden = None if weights is None else inputs["hidden"]
        return inputs["q"], inputs["k"], inputs["v"], dataclasses.replace(call, hidden=hidden, weights=weights)

    def close(actual: Tensor, expected: Tensor, what: str, advice: str, floor: float = 1e-30) -> None:
        error = distance(actual, expected, floor)
        require(error <= limit, f"{what} is {error:.2g} from the reference's, where {limit:.2g} is allowed. {advice}")

    with torch.set_grad_enabled(case.needs_grad):
        with doing("the reference"):
            expected = expect(*arguments(exact, exact_weights, reference_call))
            require(expected.shape == shape, f"it must return {list(shape)}, and returned {list(expected.shape)}")
            require(expected.isfinite().all(), "it is not finite; a mask must let every query see some key")
        given = arguments({name: x.requires_grad_() for name, x in ours.items()}, weights, call)
        actual = _attend(backend, *given, slice(0, heads))
        if distance(actual, expected) > limit:
            close(actual, expected, "the output", _cause(backend, given, expected, limit))
    if case.needs_grad:
        advice = "Keep `attend` differentiable, or have `unsupported` refuse a case that `needs_grad`"
        require(actual.requires_grad, f"the output has no gradient. {advice}")
        upstream = draw(*shape)
        actual.backward(upstream)
        expected.backward(upstream.float())
        for inputs, module in ((ours, weights), (exact, exact_weights)):
            inputs.update(module.named_parameters("weights") if module is not None else ())
        for name in exact:
            found, wanted = (torch.zeros_like(x) if x.grad is None else x.grad for x in (ours[name], exact[name]))
            # Where a query sees one key, its true gradient is zero and only rounding is left.
            close(found, wanted, f"the gradient of {name}", advice, float(upstream.float().norm()) / 20)
        return
    with torch.no_grad():
        without = "" if backend.reads_hidden or weights is None else ", and no `call.hidden` as `reads_hidden` is false"
        with doing(f"given only the heads from {heads // 2} on{without}, as on many GPUs"):
            some = _attend(backend, *arguments(ours, weights, rank_call), slice(heads // 2, heads))
            close(some, expected[:, :, heads // 2 :], "the output", "Number the heads from `call.head_offset`")
        if weights is not None and backend.without_weights:
            with doing("with `call.weights` None, which `without_weights` allows"):
                given = arguments(ours, None, dataclasses.replace(call, state={}))
                require(_attend(backend, *given, slice(0, heads)).isfinite().all(), "it is not finite")
