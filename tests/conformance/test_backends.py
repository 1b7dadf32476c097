import dataclasses
import itertools
import json

import pytest
import torch

from tests.attn_sta.test_operator import visible
from tests.attn_vsa.test_operator import dense_vsa
from tests.block_sparse import oracle
from vcore.attention import AttentionBackend, Plan
from vcore.testing import check_backend, masked_attention

ONE = {"grids": [(2, 3, 3)], "head_dim": 8}


def test_dense():
    check_backend("dense", head_dim=16)
    check_backend("dense", dtype=torch.bfloat16, **ONE)


def test_sta_with_a_window_for_each_step_layer_and_head(tmp_path):
    tile, sizes = (2, 2, 2), [(1, 1, 1), (3, 1, 3), (1, 3, 1), (3, 3, 3)]
    places = itertools.product(range(3), repeat=3)
    windows = {f"{step}_{layer}_{head}": sizes[(step + 2 * layer + head) % 4] for step, layer, head in places}
    (tmp_path / "strategy.json").write_text(json.dumps(windows))

    def mask(q, k, call):
        geometry = call.plan.case.geometry
        masks = [visible(geometry.grid, tile, windows[f"{call.step}_{call.layer}_{head}"]) for head in range(3)]
        return oracle.with_text(torch.stack(masks), geometry.text_length, geometry.text_length)

    options = {"strategy": tmp_path / "strategy.json", "tile": tile}
    check_backend("sta", options, mask=mask, grids=[(5, 6, 5), (6, 5, 6)], head_dim=16)


def test_vsa():
    def reference(q, k, v, call):
        geometry, gate = call.plan.case.geometry, call.weights(call.hidden).view_as(q)
        return dense_vsa(q, k, v, gate, geometry.grid, 0.6, geometry.text_length, q.dtype)

    check_backend("vsa", {"sparsity": 0.6}, reference=reference, head_dim=16)


def test_causal():
    def mask(q, k, call):
        frames = call.plan.case.geometry.grid[0]
        frame = torch.arange(frames).repeat_interleave(q.shape[1] // frames)
        end = (frame // 2 * 2 + 2).clamp(max=frames)[:, None]
        return (frame < end) & ((frame < 1) | (frame >= end - 3))

    check_backend("causal", {"frames_per_block": 2, "window": 4, "sink": 1}, mask=mask, head_dim=16)


class Plain(AttentionBackend):
    def kernel(self, case):
        return "plain"

    def attend(self, q, k, v, call):
        return masked_attention(q, k, v)


def reversed_plan(self, case):
    return Plan(case, torch.arange(18).flip(0))


def banded(q, k, call):
    """Head h sees the keys up to h places ahead."""
    place = torch.arange(q.shape[1])
    return place <= place[:, None] + torch.arange(q.shape[2])[:, None, None]


def gated(q, k, v, call):
    return masked_attention(q, k, v) * call.weights(call.hidden).view_as(q)


def forgetful(self, case):
    self.grid = case.geometry.grid
    return Plan(case, None)


def attending(attend):
    return {"attend": lambda self, *arguments: attend(*arguments)}


BANDED = attending(lambda q, k, v, call: masked_attention(q, k, v, banded(q, k, call)))
GATE = {"layer_weights": lambda self, heads, head_dim: torch.nn.Linear(heads * head_dim, heads * head_dim)}
TRAVELLING = GATE | {"per_token": lambda self, hidden, weights: weights(hidden)}
GATED = attending(lambda q, k, v, call: masked_attention(q, k, v) * call.per_token)
BROKEN = {
    "supports none of the cases: no GPU": ({"unsupported": lambda self, case: "no GPU"}, {}),
    "`kernel` must return the kernel's name": ({"kernel": lambda self, case: None}, {}),
    "each of the 18 video tokens once": ({"plan": lambda self, case: Plan(case, torch.arange(32))}, {}),
    "holds the case it was given": ({"plan": lambda self, case: Plan(dataclasses.replace(case, steps=9), None)}, {}),
    "output is .* order of `call.plan`": (BANDED | {"plan": reversed_plan}, {"mask": banded}),
    "5 text tokens.* the output is": (attending(lambda q, k, v, call: masked_attention(q, k[:, :18], v[:, :18])), {}),
    "the output is inf": (attending(lambda q, k, v, call: q * torch.nan), {}),
    "`call.head_offset`": (BANDED, {"mask": banded}),
    "must return torch.float32 .2, 18, 3, 8.": (attending(lambda q, k, v, call: q.transpose(1, 2)), {}),
    "in place": (attending(lambda q, k, v, call: masked_attention(q.mul_(2) / 2, k, v)), {}),
    "no gradient.*`needs_grad`": (attending(lambda q, k, v, call: masked_attention(q, k, v).detach()), {}),
    "the gradient of k is": (attending(lambda q, k, v, call: masked_attention(q, k.detach(), v)), {}),
    "the gradient of hidden": (GATED | GATE | {"per_token": lambda s, h, w: w(h.detach())}, {"reference": gated}),
    "`without_weights` allows: TypeError": (GATED | TRAVELLING | {"without_weights": "Oh"}, {"reference": gated}),
    "`reads_hidden` is false.*TypeError": (attending(gated) | GATE | {"reads_hidden": False}, {"reference": gated}),
    "the reference: .*every query see some key": ({}, {"mask": lambda q, k, call: torch.tensor(False)}),
    "step 2 and layer 2: the output is .* the scale": (
        attending(lambda q, k, v, call: masked_attention(q * (1 + (call.step + call.layer == 4)), k, v))
        | {"plan": reversed_plan},
        {},
    ),
    "heads of 128.* the scale": (
        attending(lambda q, k, v, call: masked_attention(q * q.shape[-1] ** 0.5 / 8, k, v)),
        {"head_dim": None},
    ),
    "batch of 1.*must return": (attending(lambda q, k, v, call: masked_attention(q, k, v).squeeze()), {}),
    "Key its entries by `call.layer`": (
        attending(lambda q, k, v, c: masked_attention(q, c.state.setdefault(0, k), v)),
        {},
    ),
    "`call.negative`.*TypeError": (attending(lambda q, k, v, c: masked_attention(q, None if c.negative else k, v)), {}),
    "`warm_up` must take": ({"warm_up": lambda self: None}, {}),
    "must return torch.bfloat16": (attending(lambda q, k, v, call: masked_attention(q, k, v).float()), {}),
    r"grid \(2, 3, 3\).* RuntimeError": (
        {"plan": forgetful, "attend": lambda s, q, k, v, c: masked_attention(q.unflatten(1, s.grid).view_as(q), k, v)},
        {"grids": [(2, 3, 3), (1, 2, 2)], "text_lengths": [0]},
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_backend_is_told_what_to_mend(message):
    members, keywords = BROKEN[message]
    with pytest.raises(AssertionError, match=f"the attention backend Broken.*{message}"):
        check_backend(type("Broken", (Plain,), members), **ONE | keywords)


def test_a_demanding_backend_passes_on_the_cases_that_it_asks_for():
    class Demanding(Plain):
        def unsupported(self, case):
            fits = case.steps > 12 and case.geometry.layers > 3 and case.geometry.heads % 2 == 0
            return None if fits and case.dtype == torch.float32 else "too few"

        def warm_up(self, heads, head_dim, device, dtype):
            raise RuntimeError("no GPU")

        def attend(self, q, k, v, call):
            return masked_attention(q.float(), call.state.setdefault(call.layer, k), v)

    with pytest.raises(AssertionError, match=r"too few. Pass .*`steps`, `layers`, `heads`"):
        check_backend(Demanding, **ONE)
    check_backend(Demanding, steps=13, layers=4, heads=2, **ONE)


def test_what_a_backend_refuses_is_not_asked_of_it():
    members = attending(lambda q, k, v, call: masked_attention(q, k[:, :18], v[:, :18]).detach())
    members["unsupported"] = lambda self, case: "no" if case.needs_grad or case.geometry.text_length else None
    check_backend(type("Modest", (Plain,), members), **ONE)
    check_backend(type("Gated", (Plain,), GATED | TRAVELLING | {"plan": reversed_plan}), reference=gated, **ONE)
