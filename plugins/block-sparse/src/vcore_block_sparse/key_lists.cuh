// Brings the tokens of a list into shared memory, BLOCK at a time: whole blocks through the copy engine, left-overs
// row by row. key_lists.py describes the lists. It follows the core's tiles.cuh.

struct Layout {
  const int* blocks;
  const int* lists;
  int tokens, batch_rows, head_rows, width, rest_at, shift;
};

struct List : Walk {
  int tile, shift;
  const int* whole;
  const int* granules;

  DEVICE explicit List(const Layout& layout) : shift(layout.shift) {
    const int* own = layout.blocks + 3 * blockIdx.x;
    tile = own[0], start = own[1], rows = own[2], tokens = layout.tokens;
    const int* entry = layout.lists + (i64(blockIdx.z) * layout.batch_rows + blockIdx.y * layout.head_rows + tile) * layout.width;
    whole = entry + 2, granules = entry + layout.rest_at;
    rest = __shfl_sync(~0u, entry[1], 0), steps = gathered() + __shfl_sync(~0u, entry[0], 0);
  }

  // Where this head begins in a [batch, heads, tokens].
  DEVICE i64 statistics() const { return (i64(blockIdx.z) * gridDim.y + blockIdx.y) * tokens; }

  // Left-overs come first and backwards, so that step 0 is the only one that can be short.
  DEVICE int gathered() const { return (rest + BLOCK - 1) / BLOCK; }

  // The token in a row of a gathered step, or -1.
  DEVICE int left_over(int j, int row) const {
    const int place = (gathered() - 1 - j) * BLOCK + row;
    return place < rest ? granules[place >> shift] + (place & ((1 << shift) - 1)) : -1;
  }

  // The first token of a step that is not gathered. The STAGGER blocks that run at once started one after another, so
  // each begins that much further round its list. They then read the same tokens at about the same time.
  DEVICE int whole_block(int j) const {
    int at = j - gathered();
    if (const int count = steps - gathered(); STAGGER > 1) {
      at += blockIdx.x % STAGGER * count / STAGGER;
      if (at >= count) at -= count;
    }
    return whole[at];
  }

  // One warpgroup calls this.
  DEVICE void load(const Ring& ring, const Source& source, int j, int thread) const {
    if (j >= gathered()) {
      if (thread == 0) {
        const int token = whole_block(j);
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
    ring.wait_full(j);
    if (j < gathered()) fence_async();
  }
};
