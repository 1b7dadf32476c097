"""TeaCache's published coefficients, by preset.

Source: the Wan2.1 port in ali-vilab/TeaCache (Apache-2.0). The thresholds and the choice of mode are FastVideo's.
"""

from typing import Any

Fit = dict[str, Any]


def _projection(threshold: float, *coefficients: float) -> Fit:
    """What upstream calls `use_ret_steps`."""
    forced = {"first_steps": 5, "last_steps": 0}
    return {"signal": "time_projection", "threshold": threshold, "coefficients": coefficients, **forced}


def _embedding(threshold: float, *coefficients: float) -> Fit:
    return {"signal": "time_embedding", "threshold": threshold, "coefficients": coefficients}


FITS = {
    "wan2.1-t2v-1.3b": (
        _projection(0.08, -52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664),
        _embedding(0.08, 2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774),
    ),
    "wan2.1-t2v-14b": (
        _embedding(0.2, -5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404),
        _projection(0.2, -303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525),
    ),
    "wan2.1-i2v-14b-480p": (
        _projection(0.26, 257151.496, -35422.9917, 1402.86849, -13.5890334, 0.132517977),
        _embedding(0.26, -302.33167, 223.948934, -52.546397, 5.8734844, -0.201973289),
    ),
    "wan2.1-i2v-14b-720p": (
        _projection(0.3, 8107.0546, 2133.93892, -372.934672, 16.6203073, -0.0417769401),
        _embedding(0.3, -114.36346466, 65.26524496, -18.82220707, 4.91518089, -0.23412683),
    ),
}
