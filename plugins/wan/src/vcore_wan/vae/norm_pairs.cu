// RMS norm and SiLU from channels-last frames to the four sets of planes that `causal_conv.cu` takes for each pair.
//
// Four neighbouring threads share a pixel, and each has one group of every 32 channels. They follow it through time,
// so they can replace its `history`, the last two activated frames in planes, without a race.

#include "activation.cuh"

struct Frames {
  uint4* terms[2 * MAX_FRAMES];
};

// After an odd `count`, the last frame is paired with itself.
extern "C" __global__ void __launch_bounds__(THREADS)
norm_pairs(const __grid_constant__ Frames frames, const uint4* __restrict__ in, const float2* __restrict__ gamma,
           uint4* history, int count, int pixels, int groups) {
  const int quad = threadIdx.x % 4, pixel = blockIdx.x * (THREADS / 4) + threadIdx.x / 4;
  uint4 *older = history, *newer = history + i64(groups) * pixels;
  for (int frame = 0; frame < count; frame += 2) {
    const bool whole = frame + 1 < count;
    // Threads past the end repeat the last pixel, because the shuffles need whole warps.
    const uint4* first = in + (i64(frame) * pixels + min(pixel, pixels - 1)) * groups;
    const uint4* second = whole ? first + i64(pixels) * groups : first;
    const float first_scale = norm_scale(first, groups), second_scale = norm_scale(second, groups);
    if (pixel >= pixels) continue;

    _Pragma("unroll 1") for (int group = quad; group < groups; group += 4) {
      float x[4][8], terms[4][8];
      unpack_group(x[0], older[group * pixels + pixel]), unpack_group(x[1], newer[group * pixels + pixel]);
      unpack_group(x[2], first[group]), unpack_group(x[3], second[group]);
      activate(x[2], first_scale, gamma + 4 * group), activate(x[3], second_scale, gamma + 4 * group);
      UNROLL for (int i = 0; i < 8; ++i) {
        terms[0][i] = x[1][i] + x[2][i], terms[1][i] = x[2][i] - x[1][i];
        terms[2][i] = x[0][i] - x[2][i], terms[3][i] = x[3][i] - x[1][i];
        if (whole) x[1][i] = x[2][i];
      }
      UNROLL for (int t = 0; t < 4; ++t) store_16_bits(frames.terms[2 * frame + t], pixels, group, pixel, terms[t]);
      store_16_bits(older, pixels, group, pixel, x[1]), store_16_bits(newer, pixels, group, pixel, x[3]);
    }
  }
}
