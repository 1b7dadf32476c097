// The Hopper form of rotate.py's `_rotate_and_round`, for heads of 128. Triton moves each head between layouts
// several times, and takes five times as long.
//
// A block takes one granule. A warp has 8 of its slots and every fourth head, and a thread has the channels
// 32 i + 8 quad + e of one slot. They are written side by side, which no product can tell, as queries and keys agree.
//
// HEAD is a head's stride. PER_HEAD, ORDERED and ANGLES give the kind of norm, as `variant` in rotate.py works it out.

constexpr int DIM = 128, OWN = 32, LANES = 4;

// Adds a head's 8 rows. Each exchange halves the channels that a thread keeps, which leaves it 4.
DEVICE float4 sum_of_rows(const float (&x)[OWN], bool real) {
  float kept[OWN];
  UNROLL for (int i = 0; i < OWN; ++i) kept[i] = real ? x[i] : 0;
  UNROLL for (int half = 16; half >= 4; half /= 2) {
    const bool upper = threadIdx.x & half;
    UNROLL for (int i = 0; i < 16; ++i)
      if (i < half) kept[i] = (upper ? kept[half + i] : kept[i]) + __shfl_xor_sync(~0u, upper ? kept[i] : kept[half + i], half);
  }
  return {kept[0], kept[1], kept[2], kept[3]};
}

DEVICE void hadamard(float (&x)[OWN]) {
  UNROLL for (int bit = 1; bit < OWN; bit *= 2) UNROLL for (int i = 0; i < OWN; ++i) {
    if (i & bit) continue;
    const float a = x[i], b = x[i | bit];
    x[i] = a + b, x[i | bit] = a - b;
  }
  UNROLL for (int bit = 1; bit < 4; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1 : 1;
    UNROLL for (int i = 0; i < OWN; ++i) x[i] = sign * x[i] + __shfl_xor_sync(~0u, x[i], bit);
  }
}

// `from` is at the thread's first channel.
DEVICE void read(float (&x)[OWN], const uint4* from) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint4 words = __ldg(from + 4 * i);
    const float2 pairs[4] = {unpack(words.x), unpack(words.y), unpack(words.z), unpack(words.w)};
    UNROLL for (int e = 0; e < 4; ++e) x[8 * i + 2 * e] = pairs[e].x, x[8 * i + 2 * e + 1] = pairs[e].y;
  }
}

// The same under an order. Four pairs are two runs of four channels, which lie `at` 8 bytes times these from `from`.
DEVICE void read(float (&x)[OWN], const uint4* from, const int (&at)[8]) {
  if constexpr (!ORDERED) read(x, from);
  else UNROLL for (int run = 0; run < 8; ++run) {
    const uint2 words = __ldg((const uint2*)from + at[run]);
    const float2 low = unpack(words.x), high = unpack(words.y);
    float* to = x + run / 2 * 8 + run % 2;
    to[0] = low.x, to[2] = low.y, to[4] = high.x, to[6] = high.y;
  }
}

DEVICE void read(float (&x)[OWN], const float4* from) {
  UNROLL for (int i = 0; i < 8; ++i) {
    const float4 four = __ldg(from + i / 2 * 8 + i % 2);
    x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
  }
}

DEVICE void read_angles(float (&turns)[OWN], const float4* from, float factor) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float4 four = __ldg(from + 4 * i);
    const float angles[4] = {four.x, four.y, four.z, four.w};
    UNROLL for (int e = 0; e < 4; ++e)
      turns[8 * i + 2 * e] = factor * cosf(angles[e]), turns[8 * i + 2 * e + 1] = factor * sinf(angles[e]);
  }
}

DEVICE u32 four_bytes(const float* x, float factor) {
  u32 bits[4];
  UNROLL for (int e = 0; e < 4; ++e) bits[e] = __float_as_uint(x[e] * factor + 12582912.f);
  return __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40), 0x5410);
}

// Strides count 16 bytes. `gain` and `rope`, `mean`, `runs` and `sums` may be null. PER_HEAD, tokens from `turned` on
// are not turned, and have the text's gain and epsilon.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
rotate_and_round(const uint4* __restrict__ x, const uint4* __restrict__ gain, const float4* __restrict__ rope,
                 const float4* __restrict__ mean, const int* __restrict__ runs, uint4* __restrict__ out,
                 float* __restrict__ scales, float4* __restrict__ sums, i64 batch_stride, int stride, int tokens,
                 float eps, float factor, int heads, const int* __restrict__ order,
                 const uint4* __restrict__ text_gain, float text_eps, int turned) {
  __shared__ float squares[LANES][16];
  __shared__ float4 upper_sums[2][LANES][32];
  const int granule = blockIdx.x, batch = blockIdx.y, quad = threadIdx.x % 4, slot = threadIdx.x % 64 / 4;
  const int lane = threadIdx.x / 64, start = runs ? runs[3 * granule + 1] : 16 * granule;
  const int count = runs ? runs[3 * granule + 2] : min(tokens - start, 16);
  const i64 token = start + min(min(slot, (count - 1) / 4 * 4 + slot % 4), count - 1);
  x += batch * batch_stride + token * stride + quad;

  float turns[OWN], own[OWN], across = 1;
  int at[8];
  if (ORDERED) UNROLL for (int run = 0; run < 8; ++run) at[run] = order[run / 2 * 32 + 8 * quad + run % 2] / 4 - 2 * quad;
  if (PER_HEAD && token < turned) {
    read(turns, rope + token * (DIM / 4) + 2 * quad);
  } else if (PER_HEAD) {
    gain = text_gain, eps = text_eps;
    UNROLL for (int i = 0; i < OWN; ++i) turns[i] = 1 - i % 2;
  } else if (gain) {
    float sum = 0;
    _Pragma("unroll 3") for (int head = lane; head < heads; head += LANES) {
      read(own, x + head * HEAD);
      UNROLL for (int i = 0; i < OWN; ++i) sum += own[i] * own[i];
    }
    if (!ANGLES) read(turns, rope + token * (DIM / 4) + 2 * quad);
    squares[lane][slot] = row_sum(sum);
    __syncthreads();
    across = rsqrtf((squares[0][slot] + squares[1][slot] + squares[2][slot] + squares[3][slot]) / (heads * DIM) + eps);
    if (!ANGLES) UNROLL for (int i = 0; i < OWN; ++i) turns[i] *= across;
  }

  _Pragma("unroll 1") for (int head = lane; head < heads; head += LANES) {
    const i64 both = batch * heads + head;
    float other[OWN];
    read(own, x + head * HEAD, at);
    if (PER_HEAD || gain) {
      if (ANGLES) read_angles(turns, rope + (token * heads + head) * (DIM / 8) + quad, across);
      // The shift gives 0, but the compiler cannot tell, and so keeps no gain in registers that are needed.
      read(other, gain + (PER_HEAD ? head >> 16 : head * (DIM / 8)) + quad, at);
      if (PER_HEAD) {
        float sum = 0;
        UNROLL for (int i = 0; i < OWN; ++i) sum += own[i] * own[i];
        const float inverse = rsqrtf(row_sum(sum) / DIM + eps);
        UNROLL for (int i = 0; i < OWN; ++i) own[i] *= inverse;
      }
      UNROLL for (int i = 0; i < OWN; i += 2) {
        const float even = own[i] * other[i], odd = own[i + 1] * other[i + 1];
        own[i] = even * turns[i] - odd * turns[i + 1], own[i + 1] = even * turns[i + 1] + odd * turns[i];
      }
    }
    if (sums) {
      const float4 sum = sum_of_rows(own, slot < count);
      float4& upper = upper_sums[head / LANES % 2][lane][threadIdx.x % 32];
      if (slot >= 8) upper = sum;
      meet(1 + lane, 64);
      const i64 at = ((i64(batch) * gridDim.x + granule) * 3 * heads + head) * (DIM / 4) + slot / 2 * 8 + 2 * quad + slot % 2;
      if (slot < 8) sums[at] = {sum.x + upper.x, sum.y + upper.y, sum.z + upper.z, sum.w + upper.w};
    }
    if (mean) {
      read(other, mean + both * (DIM / 4) + 2 * quad);
      UNROLL for (int i = 0; i < OWN; ++i) own[i] -= other[i];
    }
    hadamard(own);

    float largest = fabsf(own[0]);
    UNROLL for (int i = 1; i < OWN; ++i) largest = fmaxf(largest, fabsf(own[i]));
    largest = row_max(largest);
    if (mean) UNROLL for (int bit = 4; bit < 16; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, bit));
    const float scale = largest / 127 + 1e-30f, inverse = 1 / scale;
    const int row = slot % 4 / 2 * 8 + slot / 4 * 2 + slot % 2;
    uint4* to = out + (mean ? (both * gridDim.x + granule) * 16 + row : both * tokens + token) * (DIM / 16);
    if (mean || slot < count) UNROLL for (int piece = 0; piece < 2; ++piece) {
      const float* from = own + 16 * piece;
      to[(2 * quad + piece) ^ (mean ? row % 8 : 0)] = {four_bytes(from, inverse), four_bytes(from + 4, inverse),
                                                       four_bytes(from + 8, inverse), four_bytes(from + 12, inverse)};
    }
    if (mean && threadIdx.x % 16 == 0) {
      const u32 real = slot < count ? 0x01010101u >> 8 * max(slot + 4 - count, 0) : 0;
      ((float2*)scales)[(both * gridDim.x + granule) * 4 + slot / 4] = {scale, __uint_as_float(real)};
    }
    if (!mean && quad == 0 && slot < count) scales[both * tokens + token] = scale * factor;
  }
}
