"""Brings HDR and wide-gamut pictures to SDR with BT.709's primaries. Tags are numbered as in ITU-T H.273."""

import functools

import numpy as np
from numpy.typing import NDArray

PQ, HLG = 16, 18
BT2020, DISPLAY_P3 = 9, 12

# From linear light in each set of primaries to BT.709's.
_TO_BT709 = {
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_SDR_GAMMA, _HLG_GAMMA = 2.4, 1.2
# BT.2408 sets SDR's white at 203 nits, and shows HLG on a display of 1000.
_WHITE_NITS, _HLG_NITS, _PQ_NITS = 203, 1000, 10000
# Light up to this share of white stays as it is, and the highlights are compressed into the rest.
_KNEE = 0.5
_PIXELS_AT_ONCE = 1 << 16


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries in _TO_BT709


@functools.cache
def _light_table(transfer: int) -> NDArray[np.float32]:
    """The linear light of every 16-bit value, from 0 to 1, by BT.2100 or BT.1886."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        light = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = signal**_SDR_GAMMA
    return light.astype(np.float32)


def _mapped(pixels: NDArray[np.uint16], transfer: int, primaries: int) -> NDArray[np.floating]:
    """From [pixels, 3] to the same in SDR, from 0 to 1."""
    light = _light_table(transfer)[pixels]
    if transfer == HLG:
        light *= (light @ _BT2020_LUMINANCE)[:, None] ** (_HLG_GAMMA - 1) * (_HLG_NITS / _WHITE_NITS)
    elif transfer == PQ:
        light *= _PQ_NITS / _WHITE_NITS
    if primaries in _TO_BT709:
        light = (light @ np.array(_TO_BT709[primaries], np.float32).T).clip(0)
    if transfer in (PQ, HLG):
        # Reinhard's curve above the knee. Scaling the three channels alike keeps the hue.
        peak = np.maximum(np.maximum(light[:, 0], light[:, 1]), light[:, 2]).clip(_KNEE)
        excess = (peak - _KNEE) / (1 - _KNEE)
        light *= ((_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak)[:, None]
    return light.clip(0, 1) ** (1 / _SDR_GAMMA)


def to_sdr(pixels: NDArray[np.uint16], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """From 16-bit [height, width, 3 or 4] to 8 bits. A fourth channel is opacity."""
    source = pixels.reshape(-1, pixels.shape[2])
    result = (source >> 8).astype(np.uint8)
    for start in range(0, len(source), _PIXELS_AT_ONCE):
        run = slice(start, start + _PIXELS_AT_ONCE)
        result[run, :3] = (_mapped(source[run, :3], transfer, primaries) * 255).round()
    return result.reshape(pixels.shape)
