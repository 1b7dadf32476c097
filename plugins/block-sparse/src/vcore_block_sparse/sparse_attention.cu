// The forward pass of block-sparse attention on Hopper. key_lists.py describes the lists.
//
// A block takes BLOCK queries of one head. Its last warpgroup loads keys and values: whole blocks through the copy
// engine, left-overs row by row. Each other warpgroup owns 64 queries. It starts the product for the next keys and the
// one for the last values together, and does the softmax in their shadow. Two such warpgroups also take turns at the
// tensor cores (the scheme of FlashAttention-3, arXiv 2407.08608).

constexpr int GROUPS = BLOCK / 64;
// A tile is DIM / 64 slabs, each of BLOCK rows of 128 swizzled bytes.
constexpr int SLAB = BLOCK * 128, TILE = DIM / 64 * SLAB;

struct Source {
  TensorMap map;
  const uint4* data;
  i64 stride;  // Between tokens, in units of 16 bytes.
};

// A ring of tiles, each with a barrier for "loaded" and one for "used".
struct Ring {
  u32 tiles, barriers;
  DEVICE u32 tile(int j) const { return tiles + j % STAGES * TILE; }
  DEVICE u32 full(int j) const { return barriers + j % STAGES * 16; }
  DEVICE u32 empty(int j) const { return full(j) + 8; }
  DEVICE void wait_full(int j) const { wait(full(j), j / STAGES % 2); }
  DEVICE void wait_empty(int j) const { wait(empty(j), 1 - j / STAGES % 2); }
  DEVICE void release(int j) const { if (threadIdx.x % 32 == 0) arrive(empty(j)); }
};

DEVICE void copy_tile(u32 to, const Source& source, int token, u32 barrier) {
  arrive_expecting(barrier, TILE);
  UNROLL for (int slab = 0; slab < DIM / 64; ++slab)
    copy_box(to + slab * SLAB, source.map, blockIdx.y * DIM + 64 * slab, token, blockIdx.z, 0, barrier);
}

struct List {
  const int* whole;
  const int* granules;
  int rest, shift, tokens;

  // Left-overs come first and backwards, so that step 0 is the only one that can be short.
  DEVICE int gathered() const { return (rest + BLOCK - 1) / BLOCK; }

  DEVICE void load(const Ring& ring, const Source& source, int j, int thread) const {
    if (j >= gathered()) {
      if (thread == 0) {
        const int token = whole[j - gathered()];
        ring.wait_empty(j);
        copy_tile(ring.tile(j), source, token, ring.full(j));
      }
      return;
    }
    constexpr int PIECES = DIM / 8, ROWS = 128 / PIECES;
    const int piece = thread % PIECES, row = thread / PIECES;
    int token[BLOCK / ROWS];
    UNROLL for (int i = 0; i < BLOCK / ROWS; ++i) {
      const int place = (gathered() - 1 - j) * BLOCK + row + i * ROWS;
      token[i] = place < rest ? granules[place >> shift] + (place & ((1 << shift) - 1)) : -1;
    }
    const uint4* from = source.data + i64(blockIdx.z) * tokens * source.stride + blockIdx.y * PIECES + piece;
    const u32 to = ring.tile(j) + piece / 8 * SLAB + row * 128 + (piece % 8 ^ row % 8) * 16;
    ring.wait_empty(j);
    UNROLL for (int i = 0; i < BLOCK / ROWS; ++i)
      copy_16(to + i * ROWS * 128, from + max(token[i], 0) * source.stride, token[i] >= 0);
    hold_for_copies(ring.full(j));
    __syncwarp();
    meet(3, 128);
    if (thread == 0) arrive(ring.full(j));
  }
};

// `gate`, `coarse` and `out` are contiguous. The first two may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 3 - GROUPS)
sparse_attention(const __grid_constant__ Source q, const __grid_constant__ Source k, const __grid_constant__ Source v,
                 const u32* __restrict__ gate, const u32* __restrict__ coarse, u32* __restrict__ out, float* lse,
                 int tokens, int tiles, float scale, const int* __restrict__ blocks, const int* __restrict__ lists,
                 int batch_rows, int head_rows, int width, int rest_at, int shift) {
  const u32 queries = shared_base(), barriers = queries + (!QREG + 2 * STAGES) * TILE, loaded = barriers + 32 * STAGES;
  const Ring keys{queries + !QREG * TILE, barriers}, values{keys.tiles + STAGES * TILE, barriers + 16 * STAGES};
  if (threadIdx.x == 0) {
    for (int s = 0; s < 2 * STAGES; ++s) barrier_init(barriers + 16 * s, 1), barrier_init(barriers + 16 * s + 8, 4 * GROUPS);
    barrier_init(loaded, 1);
    fence_async();
  }
  const int tile = blocks[3 * blockIdx.x], start = blocks[3 * blockIdx.x + 1], rows = blocks[3 * blockIdx.x + 2];
  const int* entry = lists + (i64(blockIdx.z) * batch_rows + blockIdx.y * head_rows + tile) * width;
  const List list{entry + 2, entry + rest_at, __shfl_sync(~0u, entry[1], 0), shift, tokens};
  const int steps = list.gathered() + __shfl_sync(~0u, entry[0], 0);
  const int group = warpgroup(), thread = threadIdx.x % 128, quad = thread % 4;
  __syncthreads();

  if (group == GROUPS) {
    give_up_registers<56>();
    if (!QREG && thread == 0 && steps > 0) copy_tile(queries, q, start, loaded);
    const int last = thread == 0 ? steps : list.gathered();
    _Pragma("unroll 1") for (int j = 0; j <= last; ++j) {
      if (j < steps) list.load(keys, k, j, thread);
      if (j > 0) list.load(values, v, j - 1, thread);
    }
    finish_copies();
    return;
  }

  take_registers<GROUPS == 2 ? 224 : 200>();
  float o[DIM / 2] = {}, s[BLOCK / 2], peak[2], total[2] = {}, decay[2];
  u32 p[BLOCK / 16][4];
  peak[0] = peak[1] = __int_as_float(0xff800000);

  u32 query[DIM / 16][4];
  if (QREG) UNROLL for (int r = 0; r < 2; ++r) {
    const int row = min(64 * group + thread / 32 * 16 + thread % 32 / 4 + 8 * r, rows - 1);
    const uint4* from = q.data + (i64(blockIdx.z) * tokens + start + row) * q.stride + blockIdx.y * (DIM / 8);
    UNROLL for (int i = 0; i < DIM / 8; ++i) query[i / 2][i % 2 * 2 + r] = __ldg((const u32*)(from + i) + quad);
  }

  auto start_logits = [&](int j) {
    const u64 a = descriptor(queries + group * 64 * 128, 16, 1024, true), b = descriptor(keys.tile(j), 16, 1024, true);
    mma_begin();
    UNROLL for (int i = 0; i < DIM / 16; ++i) {
      const int offset = (i / 4 * SLAB + i % 4 * 32) / 16;
      if (QREG) mma<false>(s, query[i], b + offset, i > 0);
      else mma(s, a + offset, b + offset, i > 0);
    }
    mma_commit();
  };
  auto start_output = [&](int j) {
    const u64 b = descriptor(values.tile(j), SLAB, 1024, true);
    mma_begin();
    UNROLL for (int i = 0; i < BLOCK / 16; ++i) mma<true>(o, p[i], b + i * 128, true);
    mma_commit();
  };
  auto await = [&](const Ring& ring, int j) {
    ring.wait_full(j);
    if (j < list.gathered()) fence_async();
  };
  auto softmax = [&] {
    UNROLL for (int r = 0; r < 2; ++r) {
      float top = fmaxf(s[2 * r], s[2 * r + 1]);
      UNROLL for (int i = 4 + 2 * r; i < BLOCK / 2; i += 4) top = fmaxf(top, fmaxf(s[i], s[i + 1]));
      top = fmaxf(peak[r], row_max(top) * scale);
      if (LAZY && top < peak[r] + 8) top = peak[r];
      decay[r] = exp2f(peak[r] - top);
      peak[r] = top;
      total[r] *= decay[r];
    }
    UNROLL for (int i = 0; i < BLOCK / 2; ++i) total[i / 2 % 2] += s[i] = exp2f(s[i] * scale - peak[i / 2 % 2]);
  };
  auto narrow = [&] { UNROLL for (int i = 0; i < BLOCK / 4; ++i) p[i / 4][i % 4] = pack(s[2 * i], s[2 * i + 1]); };

  if (steps > 0) {
    if (TURNS && GROUPS == 2 && group == 1 && steps > 1) pass(1, 256);
    if (!QREG) wait(loaded, 0);
    await(keys, 0);
    start_logits(0);
    mma_wait<0>();
    pin(s);
    keys.release(0);
    if (const int real = list.rest % BLOCK) {
      UNROLL for (int i = 0; i < BLOCK / 2; ++i)
        if (i / 4 * 8 + 2 * quad + i % 2 >= real) s[i] = __int_as_float(0xff800000);
    }
    softmax();
    narrow();
    if (steps > 1) await(keys, 1);
    _Pragma("unroll 1") for (int j = 1; j < steps; ++j) {
      if (TURNS && GROUPS == 2) meet(1 + group, 256);
      start_logits(j);
      if (!LAZY) UNROLL for (int i = 0; i < DIM / 2; ++i) o[i] *= decay[i / 2 % 2];
      pin(o);
      await(values, j - 1);
      start_output(j - 1);
      if (TURNS && GROUPS == 2 && (group == 0 || j + 1 < steps)) pass(2 - group, 256);
      mma_wait<1>();
      pin(s);
      keys.release(j);
      softmax();
      pin(s);
      // Here rather than at the top: without a branch in between, ptxas moves the wait below above the softmax.
      if (j + 1 < steps) await(keys, j + 1);
      mma_wait<0>();
      pin(o), pin(s);
      values.release(j - 1);
      narrow();
      if (LAZY && __any_sync(~0u, decay[0] * decay[1] < 1)) UNROLL for (int i = 0; i < DIM / 2; ++i) o[i] *= decay[i / 2 % 2];
    }
    if (!LAZY) UNROLL for (int i = 0; i < DIM / 2; ++i) o[i] *= decay[i / 2 % 2];
    pin(o);
    await(values, steps - 1);
    start_output(steps - 1);
    mma_wait<0>();
    pin(o);
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = 64 * group + thread / 32 * 16 + thread % 32 / 4 + 8 * r;
    const float sum = steps > 0 ? row_sum(total[r]) : 1, inverse = 1 / sum;
    if (row >= rows) continue;
    const i64 at = ((i64(blockIdx.z) * tokens + start + row) * gridDim.y + blockIdx.y) * (DIM / 2) + quad;
    const i64 pooled = ((i64(blockIdx.z) * tiles + tile) * gridDim.y + blockIdx.y) * (DIM / 2) + quad;
    u32 gates[DIM / 8], added[DIM / 8];
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      gates[i] = gate ? gate[at + 4 * i] : pack(1, 1);
      added[i] = coarse ? coarse[pooled + 4 * i] : 0;
    }
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      const float2 g = unpack(gates[i]), c = unpack(added[i]);
      out[at + 4 * i] = pack(o[4 * i + 2 * r] * inverse + g.x * c.x, o[4 * i + 2 * r + 1] * inverse + g.y * c.y);
    }
    if (quad == 0) lse[(i64(blockIdx.z) * gridDim.y + blockIdx.y) * tokens + start + row] = peak[r] + log2f(sum);
  }
}
