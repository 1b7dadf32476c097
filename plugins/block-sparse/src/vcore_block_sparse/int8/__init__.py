"""Attention in 8-bit integers, dense or between tiles, for inference.

Queries and keys follow SageAttention (arXiv 2410.02367 and 2411.10958): the mean key is subtracted, and small groups of
tokens share a scale. Both are first rotated by a Hadamard matrix, which spreads outlier channels. Values are scaled by
channel. Softmax weights are bytes too, relative to the highest of each 128 keys, so that a long tail of small weights
survives. The products are exact in int32 and are added up in float32.
"""

from vcore_block_sparse.int8.attention import (
    Int8Cache,
    Precision,
    dense_int8,
    fast_options,
    int8_kernel,
    int8_obstacle,
    quantised,
)

__all__ = ["Int8Cache", "Precision", "dense_int8", "fast_options", "int8_kernel", "int8_obstacle", "quantised"]
