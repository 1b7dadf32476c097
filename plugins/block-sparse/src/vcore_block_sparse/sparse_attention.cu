// The forward pass of block-sparse attention on Hopper: the core's, over a list of keys, plus a gated coarse term.

#include "attention.cuh"
#include "key_lists.cuh"

// `gate`, `coarse` and `out` are contiguous. The first two may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 3 - GROUPS)
sparse_attention(const __grid_constant__ Source q, const __grid_constant__ Source k, const __grid_constant__ Source v,
                 const u32* __restrict__ gate, const u32* __restrict__ coarse, u32* __restrict__ out, float* lse,
                 int tiles, float scale, const Layout layout) {
  attend<List>(q, k, v, scale, layout, [&](const List& list, const float (&o)[DIM / 2], const float (&logs)[2]) {
    const int quad = threadIdx.x % 4;
    u32 gates[2][DIM / 8], added[DIM / 8];
    UNROLL for (int i = 0; i < DIM / 8; ++i) gates[0][i] = gates[1][i] = pack(1, 1), added[i] = 0;
    if (coarse) {
      const u32* pooled = coarse + ((i64(blockIdx.z) * tiles + list.tile) * gridDim.y + blockIdx.y) * (DIM / 2) + quad;
      UNROLL for (int i = 0; i < DIM / 8; ++i) added[i] = pooled[4 * i];
    }
    if (gate) UNROLL for (int r = 0; r < 2; ++r) {
      const u32* from = gate + list.word(min(own_row(r), list.rows - 1)) + quad;
      UNROLL for (int i = 0; i < DIM / 8; ++i) gates[r][i] = from[4 * i];
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      if (own_row(r) >= list.rows) continue;
      u32* to = out + list.word(own_row(r)) + quad;
      UNROLL for (int i = 0; i < DIM / 8; ++i) {
        const float2 g = unpack(gates[r][i]), c = unpack(added[i]);
        to[4 * i] = pack(o[4 * i + 2 * r] + g.x * c.x, o[4 * i + 2 * r + 1] + g.y * c.y);
      }
      if (quad == 0) lse[list.statistics() + list.start + own_row(r)] = logs[r];
    }
  });
}
