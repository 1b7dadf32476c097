// A causal 3 x 3 x 3 convolution with what follows it in the decoder: bias, residual sum, RMS norm and SiLU.
//
// A block computes 16 x 16 pixels of BLOCK output channels at a time. For 16 input channels of one frame it holds the
// 18 x 18 pixels around them once, and each of the nine taps reads that patch at its own offset. An implicit GEMM
// would fetch it nine times, which at 96 channels is more than the L2 cache can deliver.
//
// One warpgroup loads, and two multiply: each has 8 rows of pixels, as two 8 x 8 tiles.

constexpr int SIDE = 18, PLANE = SIDE * SIDE * 16;  // A plane holds 8 channels of the patch.
constexpr int TAP = 2 * BLOCK * 16, WEIGHTS = 9 * TAP, STAGE = WEIGHTS + 2 * PLANE;
constexpr int STAGES = (SHARED_BYTES - 256) / STAGE;
constexpr int COPIES = (2 * SIDE * SIDE + 127) / 128;

// Frames are separate allocations, so that a frame becomes history without being copied.
struct Frames {
  const uint4* in[MAX_FRAMES + 2];
  uint4* activated[MAX_FRAMES];
};

struct Tile {
  int block, frame, x, y;

  // Tiles that read the same pixels are neighbours in this order.
  DEVICE Tile(int item, int blocks, int frames, int across)
      : block(item % blocks), frame(item / blocks % frames), x(item / blocks / frames % across * 16),
        y(item / blocks / frames / across * 16) {}
};

DEVICE float silu(float x) {
  float t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(0.5f * x));
  return fmaf(0.5f * x, t, 0.5f * x);
}

// Sizes and strides count groups of 8 channels. `skip` and `sum` are channels-last. The activated frames are
// [group, y, x], and need all channels in one block. Each of `skip`, `sum` and `gamma` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
causal_conv(const __grid_constant__ Frames frames, const char* weights, const float2* __restrict__ bias,
            const uint4* __restrict__ skip, const float2* __restrict__ gamma, uint4* __restrict__ sum, int count,
            int height, int width, int in_groups, int out_groups, int pixel_stride, int group_stride) {
  const u32 stages = shared_base(), full = stages + STAGES * STAGE, empty = full + 8 * STAGES;
  if (threadIdx.x == 0) {
    for (int s = 0; s < STAGES; ++s) barrier_init(full + 8 * s, 128 + 1), barrier_init(empty + 8 * s, 8);
    fence_async();
  }
  __syncthreads();

  const int blocks = (8 * out_groups + BLOCK - 1) / BLOCK, across = (width + 15) / 16, chunks = in_groups / 2;
  const int items = blocks * count * across * ((height + 15) / 16);
  const int group = warpgroup(), thread = threadIdx.x % 128;
  int s = 0, parity = 0;

  if (group == 2) {
    give_up_registers<BLOCK == 192 ? 40 : 72>();
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Tile tile(item, blocks, count, across);
      int offsets[COPIES];
      UNROLL for (int i = 0; i < COPIES; ++i) {
        const int pixel = thread / 2 + 64 * i, y = tile.y + pixel / SIDE - 1, x = tile.x + pixel % SIDE - 1;
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        offsets[i] = inside ? (y * width + x) * pixel_stride + thread % 2 * group_stride : -1;
      }
      const char* w = weights + i64(tile.block) * 3 * chunks * WEIGHTS;
      _Pragma("unroll 1") for (int time = 0; time < 3; ++time) {
        const uint4* in = frames.in[tile.frame + time];
        _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk, w += WEIGHTS, in += 2 * group_stride) {
          wait(empty + 8 * s, parity ^ 1);
          if (thread == 0) {
            arrive_expecting(full + 8 * s, WEIGHTS);
            copy_bytes(stages + s * STAGE, w, WEIGHTS, full + 8 * s);
          }
          const u32 patch = stages + s * STAGE + WEIGHTS + thread % 2 * PLANE + thread / 2 * 16;
          UNROLL for (int i = 0; i < COPIES; ++i)
            if (thread / 2 + 64 * i < SIDE * SIDE) copy_16(patch + 1024 * i, in + max(offsets[i], 0), offsets[i] >= 0);
          arrive_after_copies(full + 8 * s);
          if (++s == STAGES) s = 0, parity ^= 1;
        }
      }
    }
    finish_copies();
    return;
  }

  take_registers<BLOCK == 192 ? 232 : 216>();
  const int lane = thread % 32, quad = lane % 4;
  // The second warpgroup starts late, so that each has the tensor cores while the other finishes a tile.
  if (group == 1) meet(1, 256);
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Tile tile(item, blocks, count, across);
    // This thread ends up with 4 pixels, and of each 32 channels of them, the group of 8 at `quad`.
    const int top = tile.y + 8 * group + thread / 32 * 2, left = tile.x + lane / 4;
    const int first = tile.block * (BLOCK / 8) + quad;
    auto inside = [&](int p) { return top + p % 2 < height && left + p / 2 * 8 < width && first < out_groups; };
    auto pixel = [&](int p) { return (top + p % 2) * width + left + p / 2 * 8; };
    auto at = [&](int p) { return (i64(tile.frame) * height * width + pixel(p)) * out_groups + first; };
    UNROLL for (int p = 0; p < 4; ++p) UNROLL for (int g = 0; g < BLOCK / 32; ++g)
      if (skip && inside(p) && quad == 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(skip + at(p) + 4 * g));

    float d[2][BLOCK / 2];
    int previous = 0;
    _Pragma("unroll 1") for (int step = 0; step < 3 * chunks; ++step) {
      wait(full + 8 * s, parity);
      fence_async();
      const u64 b = descriptor(stages + s * STAGE, BLOCK * 16, 128, false);
      const u64 a = descriptor(stages + s * STAGE + WEIGHTS + 8 * group * SIDE * 16, PLANE, SIDE * 16, false);
      mma_begin();
      UNROLL for (int tap = 0; tap < 9; ++tap) UNROLL for (int m = 0; m < 2; ++m)
        mma(d[m], a + tap / 3 * SIDE + tap % 3 + 8 * m, b + tap * (TAP / 16), step + tap > 0);
      mma_commit();
      mma_wait<1>();
      if (step > 0 && lane == 0) arrive(empty + 8 * previous);
      if (group == 0 && step == 1 && item == blockIdx.x) pass(1, 256);
      previous = s;
      if (++s == STAGES) s = 0, parity ^= 1;
    }
    mma_wait<0>();
    pin(d[0]), pin(d[1]);
    if (lane == 0) arrive(empty + 8 * previous);

    float squares[4] = {};
    UNROLL for (int g = 0; g < BLOCK / 32; ++g) {
      uint4 residual[4];
      UNROLL for (int p = 0; p < 4; ++p) residual[p] = skip && inside(p) ? skip[at(p) + 4 * g] : uint4{0, 0, 0, 0};
      UNROLL for (int p = 0; p < 4; ++p) {
        u32 words[4] = {residual[p].x, residual[p].y, residual[p].z, residual[p].w};
        UNROLL for (int i = 0; i < 4; ++i) {
          float* x = d[p / 2] + 16 * g + 4 * i + p % 2 * 2;
          const float2 b = bias[4 * (first + 4 * g) + i], added = unpack(words[i]);
          x[0] += b.x + added.x, x[1] += b.y + added.y;
          squares[p] += x[0] * x[0] + x[1] * x[1];
          words[i] = pack(x[0], x[1]);
        }
        if (sum && inside(p)) sum[at(p) + 4 * g] = {words[0], words[1], words[2], words[3]};
      }
    }
    if (!gamma) continue;

    float scale[4];
    UNROLL for (int p = 0; p < 4; ++p) scale[p] = rsqrtf(fmaxf(row_sum(squares[p]), 1e-24f) / BLOCK);
    UNROLL for (int g = 0; g < BLOCK / 32; ++g) {
      uint4* plane = frames.activated[tile.frame] + (first + 4 * g) * height * width;
      UNROLL for (int p = 0; p < 4; ++p) {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const float* x = d[p / 2] + 16 * g + 4 * i + p % 2 * 2;
          const float2 weight = gamma[4 * (first + 4 * g) + i];
          words[i] = pack(silu(x[0] * scale[p] * weight.x), silu(x[1] * scale[p] * weight.y));
        }
        if (inside(p)) plane[pixel(p)] = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}
