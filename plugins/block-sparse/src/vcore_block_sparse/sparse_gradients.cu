// The backward pass of block-sparse attention on Hopper, as two launches that mirror each other:
//
//   KEYS   owns a, b   visits x, y   along               and makes
//   0      q, dO       k, v          the mask            dq, and each query's log-sum and sum of dO * O
//   1      k, v        q, dO         its transpose       dk and dv
//
// In both, P = exp(a x' - lse), dS = P (b y' - delta) and da += dS x. For the keys also db += P y. No two blocks add
// to one gradient, so the result is repeatable. The accumulators leave no registers for a warpgroup that only loads.

#include "tiles.cuh"
#include "key_lists.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 3 - GROUPS)
sparse_gradients(const __grid_constant__ Source a, const __grid_constant__ Source b, const __grid_constant__ Source x,
                 const __grid_constant__ Source y, const u32* __restrict__ out, const float* __restrict__ lse,
                 float2* statistics, u32* __restrict__ a_gradient, u32* __restrict__ b_gradient, float scale,
                 const Layout layout) {
  constexpr int TILES = (2 + 2 * STAGES) * TILE;
  const u32 own = shared_base(), barriers = own + TILES + 16 * BLOCK, loaded = barriers + 32 * STAGES;
  const Ring xs{own + 2 * TILE, barriers}, ys{xs.tiles + STAGES * TILE, barriers + 16 * STAGES};
  // The statistics of the visited queries, for this step and the next.
  float2* const visited = (float2*)__cvta_shared_to_generic(own + TILES);
  const List list(layout);
  const int steps = list.steps, group = warpgroup(), thread = threadIdx.x, quad = thread % 4;
  if (thread == 0) {
    xs.init(), ys.init(), barrier_init(loaded, 2), fence_async();
    if (steps > 0) copy_tile(own, a, list.start, loaded), copy_tile(own + TILE, b, list.start, loaded);
  }
  __syncthreads();

  auto load = [&](int j) {
    if (group == 0 && j < steps) list.load(xs, x, j, thread), list.load(ys, y, j, thread);
    __syncwarp();
  };
  // An infinite log-sum gives a missing query no weight.
  auto fetch_statistics = [&](int j) -> float2 {
    if (!KEYS || thread >= BLOCK || j >= steps) return {};
    const int token = j < list.gathered() ? list.left_over(j, thread) : list.whole_block(j) + thread;
    return token < 0 ? float2{INFINITY, 0} : statistics[list.statistics() + token];
  };
  auto share_statistics = [&](int j, float2 values) {
    if (KEYS && thread < BLOCK) visited[j % 2 * BLOCK + thread] = values;
    if (KEYS) __syncthreads();
  };
  _Pragma("unroll 1") for (int j = 0; j < STAGES; ++j) load(j);
  share_statistics(0, fetch_statistics(0));

  float2 mine[2];
  if (!KEYS) UNROLL for (int r = 0; r < 2; ++r) {
    const int row = min(own_row(r), list.rows - 1);
    const i64 at = list.word(row) + quad;
    float delta = 0;
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      const float2 o = unpack(out[at + 4 * i]), gradient = unpack(__ldg((const u32*)b.data + at + 4 * i));
      delta += o.x * gradient.x + o.y * gradient.y;
    }
    mine[r] = {lse[list.statistics() + list.start + row], row_sum(delta)};
    if (quad == 0 && row == own_row(r)) statistics[list.statistics() + list.start + row] = mine[r];
  }

  float da[DIM / 2] = {}, db[DIM / 2] = {};
  if (steps > 0) wait(loaded, 0);
  _Pragma("unroll 1") for (int j = 0; j < steps; ++j) {
    float2 next;
    _Pragma("unroll 1") for (int first = 0; first < BLOCK; first += 64) {
      float s[32], ds[32];
      u32 p[4][4], narrow_ds[4][4];
      auto start_scores = [&](float (&d)[32], u32 left, const Ring& ring) {
        const u64 rows = descriptor(left + group * 64 * 128, 16, 1024, true);
        const u64 columns = descriptor(ring.tile(j) + first * 128, 16, 1024, true);
        mma_begin();
        UNROLL for (int i = 0; i < DIM / 16; ++i) mma(d, rows + channels(i), columns + channels(i), i > 0);
        mma_commit();
      };
      auto start_sum = [&](float (&d)[DIM / 2], const u32 (&weights)[4][4], const Ring& ring) {
        const u64 tokens = descriptor(ring.tile(j) + first * 128, SLAB, 1024, true);
        mma_begin();
        UNROLL for (int i = 0; i < 4; ++i) mma<true>(d, weights[i], tokens + i * 128, true);
        mma_commit();
      };
      auto of = [&](int i) { return KEYS ? visited[j % 2 * BLOCK + first + i / 4 * 8 + 2 * quad + i % 2] : mine[i / 2 % 2]; };

      list.await(xs, j), list.await(ys, j);
      start_scores(s, own, xs);
      start_scores(ds, own + TILE, ys);
      if (first == 0) next = fetch_statistics(j + 1);
      __syncwarp();
      mma_wait<1>();
      pin(s);
      UNROLL for (int i = 0; i < 32; ++i) s[i] = exp2f(s[i] * scale - of(i).x);
      if (KEYS) narrow(p, s), start_sum(db, p, ys);
      else if (j == 0) list.hide_filler(s, first, 0);
      pin(s);
      mma_wait<KEYS>();
      pin(ds);
      UNROLL for (int i = 0; i < 32; ++i) ds[i] = s[i] * (ds[i] - of(i).y);
      narrow(narrow_ds, ds);
      start_sum(da, narrow_ds, xs);
      mma_wait<0>();
      pin(da);
      if (KEYS) pin(db);
    }
    xs.release(j), ys.release(j);
    share_statistics(j + 1, next);
    load(j + STAGES);
  }

  const float natural = scale * 0.69314718f;
  UNROLL for (int r = 0; r < 2; ++r) {
    if (own_row(r) >= list.rows) continue;
    const i64 at = list.word(own_row(r)) + quad;
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      a_gradient[at + 4 * i] = pack(da[4 * i + 2 * r] * natural, da[4 * i + 2 * r + 1] * natural);
      if (KEYS) b_gradient[at + 4 * i] = pack(db[4 * i + 2 * r], db[4 * i + 2 * r + 1]);
    }
  }
}
