// A causal 3 x 3 x 3 convolution with what follows it in the VAE: bias, residual sum, RMS norm and SiLU.
//
// A block computes 16 x 16 pixels of BLOCK output channels at a time. For 16 input channels of one frame it holds the
// 18 x 18 pixels around them once, and each of the nine taps reads that patch at its own offset. An implicit GEMM
// would fetch it nine times, which at 96 channels is more than the L2 cache can deliver.
//
// One warpgroup loads, and two multiply: each has 8 rows of pixels, as two 8 x 8 tiles.
//
// With INT8 the same bytes hold 32 input channels. With DOUBLES it is the convolution of a single frame at twice its
// size: the four pixels that an input pixel becomes are its phases, each a 2 x 2 convolution in a block of its own.
//
// With PAIRS, two frames take four 3 x 3 convolutions instead of six, by Winograd's F(2, 3) in time. `norm_pairs.cu`
// writes their inputs. The first frame is m0 + m1 + m2 and the second m0 - m1 + m3, so m0 - m1 waits in `spare`.

#include "activation.cuh"

constexpr int TIMES = DOUBLES ? 1 : PAIRS ? 4 : 3, SPAN = DOUBLES ? 2 : 3, ZOOM = DOUBLES ? 2 : 1, PHASES = ZOOM * ZOOM;
constexpr int SIDE = 18, PLANE = SIDE * SIDE * 16;  // A plane holds 16 bytes of each pixel of the patch.
constexpr int TAP = 2 * BLOCK * 16, WEIGHTS = SPAN * SPAN * TAP, STAGE = WEIGHTS + 2 * PLANE;
constexpr int STAGES = (SHARED_BYTES - 256) / STAGE;
constexpr int COPIES = (2 * SIDE * SIDE + 127) / 128;

// Frames are separate allocations, so that a frame becomes history without being copied.
struct Frames {
  const uint4* in[2 * MAX_FRAMES];
  uint4* activated[MAX_FRAMES];
};

struct Tile {
  int block, frame, x, y;

  // Tiles that read the same pixels are neighbours in this order.
  DEVICE Tile(int item, int blocks, int frames, int across)
      : block(item % blocks), frame(item / blocks % frames), x(item / blocks / frames % across * 16),
        y(item / blocks / frames / across * 16) {}
};

template <int INTEGERS> struct Accumulator { using Type = float; };
template <> struct Accumulator<1> { using Type = int; };

DEVICE void multiply(float (&d)[BLOCK / 2], u64 a, u64 b, int accumulate) { mma(d, a, b, accumulate); }
DEVICE void multiply(int (&d)[BLOCK / 2], u64 a, u64 b, int accumulate) { mma8(d, a, b, accumulate); }

DEVICE float to_float(float x) { return x; }
// In the integer's own register.
DEVICE float to_float(int x) {
  asm volatile("cvt.rn.f32.s32 %0, %0;" : "+r"(x));
  return __int_as_float(x);
}

// Calls `visit` with each four accumulators, and the place in `spare` that only this thread uses for them.
template <class Number, class Visit> DEVICE void each_four(Number (&d)[2][BLOCK / 2], float4* spare, Visit visit) {
  UNROLL for (int i = 0; i < BLOCK / 4; ++i) {
    Number* x = d[i / (BLOCK / 8)] + i % (BLOCK / 8) * 4;
    float4 own = {float(x[0]), float(x[1]), float(x[2]), float(x[3])};
    visit(own, spare[256 * i]);
    x[0] = own.x, x[1] = own.y, x[2] = own.z, x[3] = own.w;
  }
}

// `in_groups` and the strides count 16 bytes, and `out_groups` 8 channels. `height` and `width` are the input's.
// `sum` is channels-last. So is `skip`, at the input's size, with `skip_phases` pictures a frame that the phases share.
// `steps` is what an INT8 product is worth in each output channel. The activated frames are planes, in INT8 if there is
// a `gain`, and need all channels in one block. Each of `skip`, `sum`, `gamma` and `gain` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
causal_conv(const __grid_constant__ Frames frames, const char* weights, const float2* __restrict__ steps,
            const float2* __restrict__ bias, const uint4* __restrict__ skip, const float2* __restrict__ gamma,
            const float2* __restrict__ gain, uint4* __restrict__ sum, float4* spare, int count, int height, int width,
            int in_groups, int out_groups, int pixel_stride, int group_stride, int skip_phases) {
  const u32 stages = shared_base(), full = stages + STAGES * STAGE, empty = full + 8 * STAGES;
  if (threadIdx.x == 0) {
    for (int s = 0; s < STAGES; ++s) barrier_init(full + 8 * s, 128 + 1), barrier_init(empty + 8 * s, 8);
    fence_async();
  }
  __syncthreads();

  const int blocks = (8 * out_groups + BLOCK - 1) / BLOCK * PHASES, across = (width + 15) / 16, chunks = in_groups / 2;
  const int rounds = PAIRS ? (count + 1) / 2 : count, items = blocks * rounds * across * ((height + 15) / 16);
  const int group = warpgroup(), thread = threadIdx.x % 128;
  int s = 0, parity = 0;
  // A path around the loop of products would make the compiler wait for each of them.
  __builtin_assume(chunks > 0);

  if (group == 2) {
    give_up_registers<BLOCK == 192 ? 40 : 72>();
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Tile tile(item, blocks, rounds, across);
      int offsets[COPIES];
      UNROLL for (int i = 0; i < COPIES; ++i) {
        const int pixel = thread / 2 + 64 * i, y = tile.y + pixel / SIDE - 1, x = tile.x + pixel % SIDE - 1;
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        offsets[i] = inside ? (y * width + x) * pixel_stride + thread % 2 * group_stride : -1;
      }
      const char* w = weights + i64(tile.block) * TIMES * chunks * WEIGHTS;
      _Pragma("unroll 1") for (int time = 0; time < TIMES; ++time) {
        const uint4* in = frames.in[(PAIRS ? 4 : 1) * tile.frame + time];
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
  spare += i64(blockIdx.x) * (BLOCK / 4) * 256 + threadIdx.x;
  for (int item = blockIdx.x, second = 0; item < items; second = PAIRS && !second, item += second ? 0 : gridDim.x) {
    const Tile tile(item, blocks, rounds, across);
    const int frame = PAIRS ? 2 * tile.frame + second : tile.frame;
    // This thread ends up with 4 pixels, and of each 32 channels of them, the group of 8 at `quad`.
    const int top = tile.y + 8 * group + thread / 32 * 2, left = tile.x + lane / 4;
    const int first = tile.block / PHASES * (BLOCK / 8) + quad, phase = u32(tile.block) % PHASES;
    const int pixels = PHASES * height * width, picture = (4 * frame + phase) * skip_phases / 4;
    const bool wanted = first < out_groups && (!PAIRS || frame < count);
    auto inside = [&](int p) { return top + p % 2 < height && left + p / 2 * 8 < width && wanted; };
    auto pixel = [&](int p) {
      return (ZOOM * (top + p % 2) + phase / 2) * ZOOM * width + ZOOM * (left + p / 2 * 8) + phase % 2;
    };
    auto at = [&](int p) { return (i64(frame) * pixels + pixel(p)) * out_groups + first; };
    auto skip_at = [&](int p) {
      return DOUBLES ? ((i64(picture) * height + top + p % 2) * width + left + p / 2 * 8) * out_groups + first : at(p);
    };
    UNROLL for (int p = 0; p < 4; ++p) UNROLL for (int g = 0; g < BLOCK / 32; ++g)
      if (skip && inside(p) && quad == 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(skip + skip_at(p) + 4 * g));

    // Left undefined, the last tile's products would hold their registers beside its sums.
    Accumulator<INT8>::Type d[2][BLOCK / 2] = {};
    const int corner = (8 * group + phase / 2) * SIDE + phase % 2;
    if (second) each_four(d, spare, [](float4& own, float4& kept) { own = kept; });
    _Pragma("unroll 1") for (int term = 3 * second; term < (PAIRS ? 3 + second : 1); ++term) {
      int previous = 0;
      _Pragma("unroll 1") for (int step = 0; step < (PAIRS ? 1 : TIMES) * chunks; ++step) {
        wait(full + 8 * s, parity);
        fence_async();
        const u64 b = descriptor(stages + s * STAGE, BLOCK * 16, 128, false);
        const u64 a = descriptor(stages + s * STAGE + WEIGHTS + corner * 16, PLANE, SIDE * 16, false);
        mma_begin();
        UNROLL for (int tap = 0; tap < SPAN * SPAN; ++tap) UNROLL for (int m = 0; m < 2; ++m)
          multiply(d[m], a + tap / SPAN * SIDE + tap % SPAN + 8 * m, b + tap * (TAP / 16), PAIRS || step + tap > 0);
        mma_commit();
        mma_wait<1>();
        if (step > 0 && lane == 0) arrive(empty + 8 * previous);
        if (group == 0 && step == 1 && term == 0 && item == blockIdx.x) pass(1, 256);
        previous = s;
        if (++s == STAGES) s = 0, parity ^= 1;
      }
      mma_wait<0>();
      pin(d[0]), pin(d[1]);
      if (lane == 0) arrive(empty + 8 * previous);
      if (PAIRS && term == 0) each_four(d, spare, [](float4& own, float4& kept) { kept = own; });
      if (PAIRS && term == 1)
        each_four(d, spare, [](float4& own, float4& kept) {
          kept = {2 * kept.x - own.x, 2 * kept.y - own.y, 2 * kept.z - own.z, 2 * kept.w - own.w};
        });
    }

    float sums[4][BLOCK / 32][8];
    UNROLL for (int m = 0; m < 2; ++m) UNROLL for (int i = 0; i < BLOCK / 2; ++i)
      sums[2 * m + i / 2 % 2][i / 16][i % 16 / 4 * 2 + i % 2] = to_float(d[m][i]);
    // The branch keeps the conversions apart from what follows. Mixed with it, they make the widest block spill.
    if (!sum && !gamma) continue;

    UNROLL for (int g = 0; g < BLOCK / 32; ++g) UNROLL for (int i = 0; i < 4; ++i) {
      const float2 step = INT8 ? steps[4 * (first + 4 * g) + i] : float2{1, 1}, b = bias[4 * (first + 4 * g) + i];
      UNROLL for (int p = 0; p < 4; ++p) {
        float* x = sums[p][g] + 2 * i;
        x[0] = x[0] * step.x + b.x, x[1] = x[1] * step.y + b.y;
      }
    }
    UNROLL for (int p = 0; p < 4; ++p)
      if (skip && inside(p)) UNROLL for (int g = 0; g < BLOCK / 32; ++g) {
        float added[8];
        unpack_group(added, skip[skip_at(p) + 4 * g]);
        UNROLL for (int i = 0; i < 8; ++i) sums[p][g][i] += added[i];
      }
    UNROLL for (int p = 0; p < 4; ++p)
      if (sum && inside(p)) UNROLL for (int g = 0; g < BLOCK / 32; ++g) sum[at(p) + 4 * g] = pack_group(sums[p][g]);
    if (!gamma) continue;

    float scale[4];
    UNROLL for (int p = 0; p < 4; ++p) {
      float squares = 0;
      UNROLL for (int g = 0; g < BLOCK / 32; ++g) UNROLL for (int i = 0; i < 8; ++i)
        squares += sums[p][g][i] * sums[p][g][i];
      scale[p] = rsqrtf(fmaxf(row_sum(squares), 1e-24f) / BLOCK);
    }
    uint4* planes = frames.activated[frame];
    UNROLL for (int g = 0; g < BLOCK / 32; ++g) {
      const int own = first + 4 * g;
      UNROLL for (int p = 0; p < 4; ++p) activate(sums[p][g], scale[p], gamma + 4 * own);
      if (gain) {
        UNROLL for (int p = 0; p < 4; ++p) {
          rotate(sums[p][g], gain + 4 * own);
          if (inside(p)) store_int8(planes, pixels, own, pixel(p), sums[p][g]);
        }
      } else {
        UNROLL for (int p = 0; p < 4; ++p) if (inside(p)) store_16_bits(planes, pixels, own, pixel(p), sums[p][g]);
      }
    }
  }
}
