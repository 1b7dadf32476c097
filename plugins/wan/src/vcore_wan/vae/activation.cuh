// An RMS norm, SiLU, and the planes in which `causal_conv.cu` reads the result.
//
// A plane holds 16 bytes of each pixel: 8 channels, or 16 in INT8. A thread has a group of 8 channels of a pixel.

DEVICE float silu(float x) {
#if IS_BF16
  float t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(0.5f * x));
  return fmaf(0.5f * x, t, 0.5f * x);
#else
  // The approximate tanh is no finer than float16 itself.
  return __fdividef(x, 1 + __expf(-x));
#endif
}

// Four numbers, rounded and saturated to INT8, with the first in the low byte.
DEVICE u32 pack_int8(float a, float b, float c, float d) {
  u32 word;
  asm("{ .reg .u32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(word) : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  return word;
}

DEVICE uint4 pack_group(const float (&x)[8]) {
  return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
}

DEVICE void unpack_group(float (&x)[8], uint4 group) {
  const u32 words[4] = {group.x, group.y, group.z, group.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(words[i]);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
}

// One over the root mean square of a channels-last pixel, which four neighbouring threads share.
DEVICE float norm_scale(const uint4* __restrict__ pixel, int groups) {
  float x[8], squares = 0;
  _Pragma("unroll 4") for (int first = 0; first < groups; first += 4) {
    unpack_group(x, pixel[first + threadIdx.x % 4]);
    UNROLL for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
  }
  return rsqrtf(fmaxf(row_sum(squares), 1e-24f) / (8 * groups));
}

// `scale` is one over the pixel's root mean square.
DEVICE void activate(float (&x)[8], float scale, const float2* __restrict__ gamma) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 weight = gamma[i];
    x[2 * i] = silu(x[2 * i] * scale * weight.x), x[2 * i + 1] = silu(x[2 * i + 1] * scale * weight.y);
  }
}

// Multiplies by `gain`, and then by the Hadamard matrix of 8 channels. See `int8.py`.
DEVICE void rotate(float (&x)[8], const float2* __restrict__ gain) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 weight = gain[i];
    x[2 * i] *= weight.x, x[2 * i + 1] *= weight.y;
  }
  UNROLL for (int bit = 1; bit < 8; bit *= 2) UNROLL for (int i = 0; i < 8; ++i)
    if (!(i & bit)) {
      const float low = x[i], high = x[i + bit];
      x[i] = low + high, x[i + bit] = low - high;
    }
}

DEVICE void store_16_bits(uint4* frame, int pixels, int group, int pixel, const float (&x)[8]) {
  frame[group * pixels + pixel] = pack_group(x);
}

DEVICE void store_int8(uint4* frame, int pixels, int group, int pixel, const float (&x)[8]) {
  uint2* halves = reinterpret_cast<uint2*>(frame + (group / 2 * pixels + pixel));
  halves[group % 2] = {pack_int8(x[0], x[1], x[2], x[3]), pack_int8(x[4], x[5], x[6], x[7])};
}
