// The forward pass of attention, over whichever keys a `List` walks.
//
// A block takes BLOCK queries of one head. Its last warpgroup loads keys and values. Each other one starts the product
// for the next keys and the one for the last values together, and does the softmax in their shadow. Two such
// warpgroups also take turns at the tensor cores (the scheme of FlashAttention-3, arXiv 2407.08608).

#include "tiles.cuh"

// A `List` is a `Walk` made from `layout`. It can `load` a step into a ring and `await` it, and all threads help with
// its first `gathered()` steps. `finish` gets the list, the output, and the base-2 log of each row's sum.
template <class List, class Layout, class Finish>
DEVICE void attend(const Source& q, const Source& k, const Source& v, float scale, const Layout& layout, Finish finish) {
  const u32 barriers = shared_base() + 2 * STAGES * TILE;
  const Ring keys{shared_base(), barriers}, values{keys.tiles + STAGES * TILE, barriers + 16 * STAGES};
  if (threadIdx.x == 0) keys.init(), values.init(), fence_async();
  const int group = warpgroup(), thread = threadIdx.x % 128, quad = thread % 4;
  __syncthreads();

  if (group == GROUPS) {
    give_up_registers<56>();
    const List list(layout);
    const int last = thread == 0 ? list.steps : list.gathered();
    _Pragma("unroll 1") for (int j = 0; j <= last; ++j) {
      if (j < list.steps) list.load(keys, k, j, thread);
      if (j > 0) list.load(values, v, j - 1, thread);
    }
    finish_copies();
    return;
  }

  take_registers<GROUPS == 2 ? 224 : 200>();
  const List list(layout);
  const int steps = list.steps;
  float o[DIM / 2] = {}, s[BLOCK / 2], peak[2] = {-INFINITY, -INFINITY}, total[2] = {}, decay[2];
  u32 p[BLOCK / 16][4], query[DIM / 16][4];
  UNROLL for (int r = 0; r < 2; ++r) {
    const i64 token = i64(blockIdx.z) * list.tokens + list.start + min(own_row(r), list.rows - 1);
    const uint4* from = q.data + token * q.stride + blockIdx.y * (DIM / 8);
    UNROLL for (int i = 0; i < DIM / 8; ++i) query[i / 2][i % 2 * 2 + r] = __ldg((const u32*)(from + i) + quad);
  }

  auto start_logits = [&](int j) {
    const u64 b = descriptor(keys.tile(j), 16, 1024, true);
    mma_begin();
    UNROLL for (int i = 0; i < DIM / 16; ++i) mma<false>(s, query[i], b + channels(i), i > 0);
    mma_commit();
  };
  auto start_output = [&](int j) {
    pin(o);
    list.await(values, j);
    const u64 b = descriptor(values.tile(j), SLAB, 1024, true);
    mma_begin();
    UNROLL for (int i = 0; i < BLOCK / 16; ++i) mma<true>(o, p[i], b + i * 128, true);
    mma_commit();
  };
  auto softmax = [&] {
    UNROLL for (int r = 0; r < 2; ++r) {
      float top = fmaxf(s[2 * r], s[2 * r + 1]);
      UNROLL for (int i = 4 + 2 * r; i < BLOCK / 2; i += 4) top = fmaxf(top, fmaxf(s[i], s[i + 1]));
      top = row_max(top) * scale;
      // Weights may exceed 1 by up to 2^8, so that the output seldom has to be rescaled.
      if (top < peak[r] + 8) top = peak[r];
      decay[r] = exp2f(peak[r] - top);
      peak[r] = top;
      total[r] *= decay[r];
    }
    UNROLL for (int i = 0; i < BLOCK / 2; ++i) total[i / 2 % 2] += s[i] = exp2f(s[i] * scale - peak[i / 2 % 2]);
  };

  if (steps > 0) {
    if (GROUPS == 2 && group == 1 && steps > 1) pass(1, 256);
    list.await(keys, 0);
    start_logits(0);
    mma_wait<0>();
    pin(s);
    keys.release(0);
    list.hide_filler(s, 0, -INFINITY);
    softmax();
    narrow(p, s);
    if (steps > 1) list.await(keys, 1);
    _Pragma("unroll 1") for (int j = 1; j < steps; ++j) {
      if (GROUPS == 2) meet(1 + group, 256);
      start_logits(j);
      start_output(j - 1);
      if (GROUPS == 2 && (group == 0 || j + 1 < steps)) pass(2 - group, 256);
      mma_wait<1>();
      pin(s);
      keys.release(j);
      softmax();
      pin(s);
      // Here rather than at the top: without a branch in between, ptxas moves the wait below above the softmax.
      if (j + 1 < steps) list.await(keys, j + 1);
      mma_wait<0>();
      pin(o), pin(s);
      values.release(j - 1);
      narrow(p, s);
      if (__any_sync(~0u, decay[0] * decay[1] < 1)) UNROLL for (int i = 0; i < DIM / 2; ++i) o[i] *= decay[i / 2 % 2];
    }
    start_output(steps - 1);
    mma_wait<0>();
    pin(o);
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const float sum = steps > 0 ? row_sum(total[r]) : 1, inverse = 1 / sum;
    UNROLL for (int i = 2 * r; i < DIM / 2; i += 4) o[i] *= inverse, o[i + 1] *= inverse;
    peak[r] += log2f(sum);
  }
  finish(list, o, peak);
}
