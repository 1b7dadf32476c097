// Brings the tokens of a list into shared memory, BLOCK at a time: whole blocks through the copy engine, left-overs
// row by row. key_lists.py describes the lists.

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

struct Layout {
  const int* blocks;
  const int* lists;
  int tokens, batch_rows, head_rows, width, rest_at, shift;
};

// The tokens that a block owns, and its list of those that it visits.
struct List {
  int tile, start, rows, tokens, shift, rest, steps;
  const int* whole;
  const int* granules;

  DEVICE explicit List(const Layout& layout) : tokens(layout.tokens), shift(layout.shift) {
    const int* own = layout.blocks + 3 * blockIdx.x;
    tile = own[0], start = own[1], rows = own[2];
    const int* entry = layout.lists + (i64(blockIdx.z) * layout.batch_rows + blockIdx.y * layout.head_rows + tile) * layout.width;
    whole = entry + 2, granules = entry + layout.rest_at;
    rest = __shfl_sync(~0u, entry[1], 0), steps = gathered() + __shfl_sync(~0u, entry[0], 0);
  }

  // Where an owned row is in a contiguous [batch, tokens, heads, DIM], in words, and in a [batch, heads, tokens].
  DEVICE i64 word(int row) const { return ((i64(blockIdx.z) * tokens + start + row) * gridDim.y + blockIdx.y) * (DIM / 2); }
  DEVICE i64 statistics() const { return (i64(blockIdx.z) * gridDim.y + blockIdx.y) * tokens; }

  // Left-overs come first and backwards, so that step 0 is the only one that can be short.
  DEVICE int gathered() const { return (rest + BLOCK - 1) / BLOCK; }

  // The token in a row of a gathered step, or -1.
  DEVICE int left_over(int j, int row) const {
    const int place = (gathered() - 1 - j) * BLOCK + row;
    return place < rest ? granules[place >> shift] + (place & ((1 << shift) - 1)) : -1;
  }

  // One warpgroup calls this.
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
    const uint4* from = source.data + i64(blockIdx.z) * tokens * source.stride + blockIdx.y * PIECES + piece;
    const u32 to = ring.tile(j) + piece / 8 * SLAB + row * 128 + (piece % 8 ^ row % 8) * 16;
    _Pragma("unroll 1") for (int first = 0; first < BLOCK; first += 64) {
      int token[64 / ROWS];
      UNROLL for (int i = 0; i < 64 / ROWS; ++i) token[i] = left_over(j, first + row + i * ROWS);
      ring.wait_empty(j);
      UNROLL for (int i = 0; i < 64 / ROWS; ++i)
        copy_16(to + (first + i * ROWS) * 128, from + max(token[i], 0) * source.stride, token[i] >= 0);
    }
    hold_for_copies(ring.full(j));
    __syncwarp();
    meet(3, 128);
    if (thread == 0) arrive(ring.full(j));
  }

  DEVICE void await(const Ring& ring, int j) const {
    wait(ring.full(j), j / STAGES % 2);
    if (j < gathered()) fence_async();
  }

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
