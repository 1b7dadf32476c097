// What attention kernels share: tiles of BLOCK tokens of one head in shared memory, and their accumulators.
// blockIdx.y is the head and blockIdx.z the batch item.

// Each warpgroup that multiplies owns 64 of a block's tokens.
constexpr int GROUPS = BLOCK / 64, STAGES = 2;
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
  DEVICE void init() const { for (int j = 0; j < STAGES; ++j) barrier_init(full(j), 1), barrier_init(empty(j), 4 * GROUPS); }
  DEVICE void wait_full(int j) const { wait(full(j), j / STAGES % 2); }
  DEVICE void wait_empty(int j) const { wait(empty(j), 1 - j / STAGES % 2); }
  DEVICE void release(int j) const { if (threadIdx.x % 32 == 0) arrive(empty(j)); }
};

DEVICE void copy_tile(u32 to, const Source& source, int token, u32 barrier) {
  arrive_expecting(barrier, TILE);
  UNROLL for (int slab = 0; slab < DIM / 64; ++slab)
    copy_box(to + slab * SLAB, source.map, blockIdx.y * DIM + 64 * slab, token, blockIdx.z, 0, barrier);
}

// Where a tile's 16 channels number `i` begin, as an offset to its descriptor.
DEVICE constexpr int channels(int i) { return (i / 4 * SLAB + i % 4 * 32) / 16; }

// The tokens that a block owns, and its walk over others. Only the walk's first step can be short.
struct Walk {
  int start, rows, tokens, steps, rest;

  // Where an owned row is in a contiguous [batch, tokens, heads, DIM], in words.
  DEVICE i64 word(int row) const { return ((i64(blockIdx.z) * tokens + start + row) * gridDim.y + blockIdx.y) * (DIM / 2); }

  // Overwrites the scores of the tokens that step 0 lacks. `s` begins at its token `first`.
  template <int COUNT> DEVICE void hide_filler(float (&s)[COUNT], int first, float value) const {
    if (const int real = rest % BLOCK)
      UNROLL for (int i = 0; i < COUNT; ++i)
        if (first + i / 4 * 8 + 2 * int(threadIdx.x % 4) + i % 2 >= real) s[i] = value;
  }
};

// Each thread holds two rows of an accumulator.
DEVICE int own_row(int r) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r; }

// An accumulator as the first factor of the next product.
template <int COUNT> DEVICE void narrow(u32 (&to)[COUNT / 8][4], const float (&from)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT / 2; ++i) to[i / 4][i % 4] = pack(from[2 * i], from[2 * i + 1]);
}
