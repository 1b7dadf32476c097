"""Inputs on which 8-bit attention kernels are known to go wrong. Each changes Gaussian q, k and v in place."""

import math


def _offset(q, k, v):
    k += 30 * k[:, :1].clone()


def _outliers(q, k, v):
    q[..., 3] *= 12
    k[..., 17] *= 12
    v[..., 5] *= 100


def _peaked(q, k, v):
    q *= 6


def _sink(q, k, v):
    """One key takes much of every row, and the rest is a long tail of weights under 1 / 255 of it."""
    q[..., 0] = 4
    k[:, 0, :, 0] = 0.25 * q.shape[-1] ** 0.5 * (0.5 + math.log(k.shape[1]))
    v[:, 1:] += 1


CASES = {
    "Gaussian": lambda q, k, v: None,
    "shared offset": _offset,
    "outlier channels": _outliers,
    "peaked rows": _peaked,
    "a sink and a long tail": _sink,
}
