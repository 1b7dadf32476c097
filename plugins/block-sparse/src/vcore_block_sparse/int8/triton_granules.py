"""What the 8-bit Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def to_byte(x):
    """Rounds to the nearest: adding 1.5 * 2^23 leaves the whole number in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True)


@triton.jit
def run_at(runs_ptr, number, tokens, SIZE: tl.constexpr):
    """A row of a `run_table`."""
    if runs_ptr is None:
        tile, start = 0, number * SIZE
        count = tl.minimum(tokens - start, SIZE)
    else:
        runs_ptr += 3 * number
        tile, start, count = tl.load(runs_ptr), tl.load(runs_ptr + 1), tl.load(runs_ptr + 2)
    return tile, start, count
