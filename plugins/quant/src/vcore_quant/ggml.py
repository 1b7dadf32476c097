"""GGML's block formats, decoded with PyTorch so that it happens on the weights' device.

Each decoder takes uint8 [blocks, bytes]. It returns integers, and for each of their equal groups a float32 scale and
perhaps an offset.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vcore_quant.packed import Packed, frozen

Decoded = tuple[Tensor, Tensor, Tensor | None]


def _half(data: Tensor) -> Tensor:
    return data.view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Numbers of `bits` bits. Each `run` bytes hold that many in their lowest bits, the next above, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None]).bitwise_and_((1 << bits) - 1).flatten(1)


def _centred(codes: Tensor, middle: int) -> Tensor:
    return codes.view(torch.int8).sub_(middle)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16).add_(_fields(data[:, :4], 1, 1), alpha=16)


def _six_bit_groups(data: Tensor) -> tuple[Tensor, Tensor]:
    """The first 16 bytes of Q4_K and Q5_K: two factors, then eight scales and eight minima of six bits each."""
    factors, early = _half(data[:, :4]), data[:, 4:12].unflatten(1, (2, 4))
    late = _fields(data[:, 12:16], 4, 4).unflatten(1, (2, 4)).add_(early >> 6, alpha=16)
    scale, least = (torch.cat([early & 63, late], 2) * factors[..., None]).unbind(1)
    return scale, -least


def _q2_k(data: Tensor) -> Decoded:
    groups = _fields(data[:, :16], 4, 16).unflatten(1, (2, 16)) * _half(data[:, 80:])[..., None]
    return _fields(data[:, 16:80], 2, 32), groups[:, 0], -groups[:, 1]


def _q3_k(data: Tensor) -> Decoded:
    codes = _fields(data[:, 32:96], 2, 32).add_(_fields(data[:, :32], 1, 32), alpha=4)
    scales = _fields(data[:, 96:104], 4, 8).add_(_fields(data[:, 104:108], 2, 4), alpha=16)
    return _centred(codes, 4), _centred(scales, 32) * _half(data[:, 108:]), None


def _q5_k(data: Tensor) -> Decoded:
    return _fields(data[:, 48:], 4, 32).add_(_fields(data[:, 16:48], 1, 32), alpha=16), *_six_bit_groups(data)


def _q6_k(data: Tensor) -> Decoded:
    codes = _fields(data[:, :128], 4, 64).add_(_fields(data[:, 128:192], 2, 32), alpha=16)
    return _centred(codes, 32), data[:, 192:208].view(torch.int8) * _half(data[:, 208:]), None


DECODERS: dict[str, Callable[[Tensor], Decoded]] = {
    "Q4_0": lambda data: (_centred(_fields(data[:, 2:], 4, 16), 8), _half(data[:, :2]), None),
    "Q4_1": lambda data: (_fields(data[:, 4:], 4, 16), _half(data[:, :2]), _half(data[:, 2:4])),
    "Q5_0": lambda data: (_centred(_five_bits(data[:, 2:]), 16), _half(data[:, :2]), None),
    "Q5_1": lambda data: (_five_bits(data[:, 4:]), _half(data[:, :2]), _half(data[:, 2:4])),
    "Q8_0": lambda data: (data[:, 2:].view(torch.int8), _half(data[:, :2]), None),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda data: (_fields(data[:, 16:], 4, 32), *_six_bit_groups(data)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


class Blocks(Packed):
    def __init__(self, kind: str, data: Tensor, rows: int, columns: int) -> None:
        super().__init__(rows, columns)
        self.kind, self.blocks = kind, frozen(data)

    def widen_into(self, out: Tensor) -> None:
        codes, scale, offset = DECODERS[self.kind](self.blocks)
        codes = codes.unflatten(1, (scale.shape[1], -1))
        if offset is None:
            torch.mul(codes, scale[..., None], out=out.view(codes.shape))
        else:
            torch.addcmul(offset[..., None], codes, scale[..., None], out=out.view(codes.shape))
