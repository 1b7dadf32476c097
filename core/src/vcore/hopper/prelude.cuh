// Hopper's asynchronous instructions. Addresses in shared memory are 32-bit numbers throughout.
//
// The compiler module defines TYPE and IS_BF16 before this file, and after it, for N of 32, 64, 96, 128, 192 and 256:
//   mma(d, a, b, accumulate)                d[64 x N] (+)= a[64 x 16] b[16 x N], from descriptors with K innermost
//   mma<N_INNERMOST>(d, a, b, accumulate)   the same with a in registers, and either layout of b
//   mma8(d, a, b, accumulate)               32 deep with K innermost, a either way: E4M3 into floats, or INT8 into ints
//   mma8_unsigned(d, a, b, accumulate)      the same into ints, from unsigned bytes
// In d, lane l of warp w has d[4 j + 2 r + e] at row 16 w + 8 r + l / 4 and column 8 j + 2 (l % 4) + e.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(64) TensorMap { char opaque[128]; };

// Two 16-bit numbers in a word.
DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack(u32 pair) {
#if IS_BF16
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
#else
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
#endif
}

// The four lanes that share a row of an accumulator.
DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// The start of dynamic shared memory, aligned to the 1024 bytes that a swizzled tile needs.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

// Taken from one lane, so that the compiler knows that it is uniform.
DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

template <int COUNT> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Named barriers among some of a block's threads.
DEVICE void meet(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void pass(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Barriers in shared memory, 8 bytes each. A fresh one counts as having finished a phase of parity 1.
DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void wait(u32 barrier, int parity) {
  asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Makes ordinary writes to shared memory visible to the tensor cores and the copy engine.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void copy_bytes(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Coordinates go from the innermost dimension outwards.
DEVICE void copy_box(u32 to, const TensorMap& map, int x, int y, int z, int w, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier) : "memory");
}

// Sixteen bytes, or zeros if not `real`.
DEVICE void copy_16(u32 to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// One of the barrier's arrivals, made when this thread's `copy_16`s have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Holds the barrier's phase open until this thread's `copy_16`s have landed, without being one of its arrivals.
DEVICE void hold_for_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A tile for the tensor cores, with PTX's two byte offsets. Adding n to a descriptor moves it on by 16 n bytes.
DEVICE u64 descriptor(u32 address, u32 leading, u32 stride, bool swizzled) {
  return (address & 0x3ffff) >> 4 | u64(leading >> 4) << 16 | u64(stride >> 4) << 32 | u64(swizzled) << 62;
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Stops the compiler from moving uses of an accumulator across a wait.
template <int COUNT> DEVICE void pin(float (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int COUNT> DEVICE void pin(int (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(d[i])::"memory");
}
