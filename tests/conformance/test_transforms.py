import pytest
import torch

from vcore.testing import check_transform


@pytest.mark.gpu
def test_fp8(tiny):
    check_transform("fp8", device="cuda", dtype=torch.bfloat16, checkpoint=tiny())


def test_a_transform_that_cannot_run_says_why(monkeypatch):
    monkeypatch.setattr("vcore_quant.fp8.FP8.unsupported", lambda *_: "it needs an NVIDIA GPU")
    with pytest.raises(AssertionError, match=r"the transform fp8: .*needs an NVIDIA GPU"):
        check_transform("fp8")


def test_the_example_quantises_both_experts(scaffold, tiny):
    scaffold("quantiser")
    check_transform("sample", tolerance=0.02, checkpoint=tiny("t2v-experts"), settings={"switch_step": 1})


WEIGHT = "nn.Parameter((weight / scale).round().to(torch.int8), requires_grad=False)"
BROKEN = {
    "moved the latents by": ("(self.weight * self.scale)", "(self.weight * self.scale * 8)"),
    "Mend `sizes`": ("x.weight.numel() +", "x.weight.numel() // 2 +"),
    "buffers are not streamed": (WEIGHT, "nn.Buffer((weight / scale).round().to(torch.int8))"),
    "loaded again.*Keep nothing of a block": (
        "        for place, layer",
        "        if vars(self).setdefault(name, block) is not block:\n            return\n        for place, layer",
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_quantiser_is_told_what_to_mend(scaffold, tiny, message):
    scaffold("quantiser", *BROKEN[message])
    with pytest.raises(AssertionError, match=f"the transform sample: .*{message}"):
        check_transform("sample", checkpoint=tiny())
