import pytest
import torch

from tests.helpers import DEVICE, KERNEL_DTYPES, assert_fused_matches
from vcore.layers import Gate
from vcore_ltx2.layers import RotaryNorm


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(3, 12), pytest.param(32, 128, marks=pytest.mark.gpu)])
def test_the_rotary_norm_on_a_slice_of_a_fused_projection(dtype, turns, heads, head_dim):
    torch.manual_seed(0)
    layer = RotaryNorm(heads, head_dim).to(DEVICE, dtype)
    layer.weight.data.normal_()
    x = torch.randn(2, 3, 3 * heads * head_dim, device=DEVICE, dtype=dtype).chunk(3, -1)[1]
    angles = torch.randn(3, heads, head_dim // 2, device=DEVICE)
    assert_fused_matches(layer, x, angles if turns else None)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(("heads", "head_dim"), [(3, 12), pytest.param(32, 128, marks=pytest.mark.gpu)])
def test_the_gate_on_heads(dtype, heads, head_dim):
    torch.manual_seed(0)
    x = torch.randn(2, heads, 5, head_dim, device=DEVICE, dtype=dtype).transpose(1, 2)
    assert_fused_matches(Gate(sigmoid=True), x.flatten(2), torch.randn(2, 5, heads, device=DEVICE, dtype=dtype))
