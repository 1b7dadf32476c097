// RMS norm and SiLU from channels-last frames to planes, where `causal_conv.cu` could not do them itself.
//
// Four neighbouring threads share a pixel, and each has one group of every 32 channels. blockIdx.y is the frame.

#include "activation.cuh"

struct Frames {
  uint4* activated[MAX_FRAMES];
};

// With a `gain` the planes are INT8, rotated in runs of 8 channels, or of 32 if `wide`.
extern "C" __global__ void __launch_bounds__(THREADS)
norm_planes(const __grid_constant__ Frames frames, const uint4* __restrict__ in, const float2* __restrict__ gamma,
            const float2* __restrict__ gain, int pixels, int groups, int wide) {
  const int quad = threadIdx.x % 4, pixel = blockIdx.x * (THREADS / 4) + threadIdx.x / 4;
  // Threads past the end repeat the last pixel, because the shuffles need whole warps.
  in += (i64(blockIdx.y) * pixels + min(pixel, pixels - 1)) * groups;
  const float scale = norm_scale(in, groups);

  uint4* frame = frames.activated[blockIdx.y];
  _Pragma("unroll 4") for (int first = 0; first < groups; first += 4) {
    const int group = first + quad;
    float x[8];
    unpack_group(x, in[group]);
    activate(x, scale, gamma + 4 * group);
    if (!gain) {
      if (pixel < pixels) store_16_bits(frame, pixels, group, pixel, x);
      continue;
    }
    rotate(x, gain + 4 * group);
    if (wide)
      UNROLL for (int bit = 1; bit < 4; bit *= 2) UNROLL for (int i = 0; i < 8; ++i)
        x[i] = fmaf(x[i], quad & bit ? -1.f : 1.f, __shfl_xor_sync(~0u, x[i], bit));
    if (pixel < pixels) store_int8(frame, pixels, group, pixel, x);
  }
}
