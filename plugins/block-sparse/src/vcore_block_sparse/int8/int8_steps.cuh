// A step of attention in 8-bit integers on Hopper. granules.py describes the inputs.
//
// A block stays on its multiprocessor and holds TEAMS teams, which take jobs from a counter. A job is up to
// 64 GROUPS queries of one head. One warp of a team fills a ring with steps of 8 granules;
// its GROUPS warpgroups take 64 queries each. While one does its softmax, the others have the tensor cores.

constexpr int DIM = 128, STEP = 8, GRANULE = 16 * DIM, TILE = STEP * GRANULE, QUERIES = 64 * DIM;
// Beside a step's keys and values lie its granules' notes, its header and its two barriers.
constexpr int NOTE = 32, SMALL = STEP * NOTE + 32, WORKERS = TEAMS * GROUPS;
static_assert(WORKERS == 3, "the registers are shared out for three");
constexpr float LOG2_255 = 7.99435344f, LOWEST = -1e20f;

struct Stage {
  u32 keys, notes;
  int parity;
  DEVICE Stage(int team, u32 j)
      : keys(shared_base() + (team * STAGES + j % STAGES) * 2 * TILE),
        notes(shared_base() + TEAMS * STAGES * 2 * TILE + WORKERS * QUERIES + (team * STAGES + j % STAGES) * SMALL),
        parity(j / STAGES % 2) {}
  DEVICE u32 values() const { return keys + TILE; }
  // The job, or -1 if none is left; then the number of granules, with LAST in a job's last step.
  DEVICE u32 header() const { return notes + STEP * NOTE; }
  DEVICE u32 full() const { return header() + 16; }
  DEVICE u32 empty() const { return header() + 24; }
  // `at` counts granules in the inputs, and `filled` those that the stage has already.
  template <typename Inputs> DEVICE void fill(const Inputs& in, i64 at, int count, int filled) const {
    copy_bytes(keys + filled * GRANULE, in.k + at * GRANULE, count * GRANULE, full());
    copy_bytes(values() + filled * GRANULE, in.v + at * GRANULE, count * GRANULE, full());
    copy_bytes(notes + filled * NOTE, in.notes + at * NOTE, count * NOTE, full());
  }
  DEVICE void publish(int job, int filled, int flag) const {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(header()), "r"(job), "r"(filled | flag) : "memory");
    arrive_expecting(full(), filled * (2 * GRANULE + NOTE));
  }
};
constexpr int LAST = 16;

DEVICE int read_shared(u32 address) {
  int value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

// Two weights, rounded to bytes, below the low half of `above`.
DEVICE u32 two_bytes(float low, float high, u32 above) {
  u32 word;
  asm("{ .reg .s32 a, b; cvt.rni.s32.f32 a, %2; cvt.rni.s32.f32 b, %1; cvt.pack.sat.u8.s32.b32 %0, a, b, %3; }"
      : "=r"(word) : "f"(low), "f"(high), "r"(above));
  return word;
}

// `sum + weight * number * 2^-149`. The bits of a number below 2^23 are that float already, so nothing is converted.
DEVICE float add_whole(float sum, float weight, int number) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(weight), "f"(__int_as_float(number)));
  return sum;
}

DEVICE void init_barriers() {
  if (threadIdx.x < TEAMS * STAGES) {
    const Stage stage(threadIdx.x / STAGES, threadIdx.x % STAGES);
    barrier_init(stage.full(), 1), barrier_init(stage.empty(), 4 * GROUPS), fence_async();
  }
}

// Each thread holds two rows of an accumulator.
DEVICE int own_row(int r) { return threadIdx.x / 32 % (4 * GROUPS) * 16 + threadIdx.x % 32 / 4 + 8 * r; }

// A job's queries go to `tile` with the 128-byte swizzle. Rows past its end repeat the last.
template <typename Inputs, typename Run>
DEVICE void fetch_queries(const Inputs& in, const Run& run, int group, u32 tile, float (&scales)[2]) {
  const i64 first = i64(run.both) * in.queries + run.start;
  const int last = run.rows - 1, piece = threadIdx.x % 8, row = threadIdx.x % 128 / 8;
  meet(1 + group, 128);
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint4* from = in.q + (first + min(group % GROUPS * 64 + row + 16 * i, last)) * 8 + piece;
    copy_16(tile + (row + 16 * i) * 128 + (piece ^ row % 8) * 16, from, true);
  }
  UNROLL for (int r = 0; r < 2; ++r) scales[r] = in.q_scales[first + min(own_row(r), last)];
  finish_copies();
  fence_async();
  meet(1 + group, 128);
}

// One step of one warpgroup, which returns the step's header. In granule g, a thread has the logits at(g, r, 0 to 3)
// of four keys that share a scale.
DEVICE int step(const Stage& stage, u32 queries, const float (&q_scale)[2], float (&o)[DIM / 2],
                float (&peak)[2], float (&total)[2]) {
  auto at = [](int g, int r, int e) { return 8 * g + e / 2 * 4 + 2 * r + e % 2; };
  const u32 notes = stage.notes + threadIdx.x % 4 * 8;
  const u64 q = descriptor(queries, 16, 1024, true), k = descriptor(stage.keys, 16, 1024, true);
  int s[64];
  wait(stage.full(), stage.parity);
  mma_begin();
  UNROLL for (int i = 0; i < DIM / 32; ++i) mma8(s, q + 2 * i, k + 2 * i, i > 0);
  mma_commit();
  const int header = __shfl_sync(~0u, read_shared(stage.header() + 4), 0);
  float k_scale[STEP], top[2], weight[2];
  UNROLL for (int g = 0; g < STEP; ++g) k_scale[g] = __int_as_float(read_shared(notes + g * NOTE));
  mma_wait<0>();
  pin(s);
  // Slots that were not filled hold older keys. Their logits become minus infinity.
  if (__builtin_expect(header % LAST < STEP, 0)) UNROLL for (int g = 0; g < STEP; ++g) {
    if (g < header % LAST) continue;
    k_scale[g] = INFINITY;
    UNROLL for (int i = 0; i < 8; ++i) s[8 * g + i] = -1;
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    top[r] = LOWEST;
    UNROLL for (int g = 0; g < STEP; ++g)
      top[r] = fmaxf(top[r], k_scale[g] * max(max(s[at(g, r, 0)], s[at(g, r, 1)]), max(s[at(g, r, 2)], s[at(g, r, 3)])));
    top[r] = row_max(top[r]) * q_scale[r];
  }
  // A step may weigh up to 2^24 times the reference, so that the output seldom has to be rescaled.
  if (__builtin_expect(__any_sync(~0u, top[0] - peak[0] > 24 || top[1] - peak[1] > 24), 0))
    UNROLL for (int r = 0; r < 2; ++r) {
      const float higher = fmaxf(peak[r], top[r]), decay = exp2f(peak[r] - higher);
      peak[r] = higher, total[r] *= decay;
      UNROLL for (int i = 2 * r; i < DIM / 2; i += 4) o[i] *= decay, o[i + 1] *= decay;
    }

  u32 p[STEP / 2][4], sums[2] = {};
  UNROLL for (int g = 0; g < STEP; ++g) {
    const u32 real = read_shared(notes + g * NOTE + 4);
    UNROLL for (int r = 0; r < 2; ++r) {
      auto level = [&](int e) { return exp2f(s[at(g, r, e)] * (k_scale[g] * q_scale[r]) + (LOG2_255 - top[r])); };
      const u32 word = two_bytes(level(0), level(1), two_bytes(level(2), level(3), 0));
      p[g / 2][g % 2 * 2 + r] = word;
      asm volatile("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sums[r]) : "r"(word), "r"(real));
    }
  }

  // In two halves of the channels, so that the first is added up while the second is multiplied.
  int read[2][DIM / 4];
  const u64 v = descriptor(stage.values(), GRANULE, 128, false);
  mma_begin();
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int i = 0; i < STEP / 2; ++i)
      mma8_unsigned(read[half], p[i], v + (2 * i * GRANULE + half * GRANULE / 2) / 16, i > 0);
    mma_commit();
  }
  // 2^100 makes up for most of `add_whole`'s factor. The rest cancels between the output and its total.
  UNROLL for (int r = 0; r < 2; ++r)
    weight[r] = exp2f(top[r] - peak[r] + 100), total[r] = add_whole(total[r], weight[r], sums[r]);
  mma_wait<1>();
  pin(read[0]);
  UNROLL for (int i = 0; i < DIM / 4; ++i) o[i] = add_whole(o[i], weight[i / 2 % 2], read[0][i]);
  mma_wait<0>();
  pin(read[1]);
  if (threadIdx.x % 32 == 0) arrive(stage.empty());
  UNROLL for (int i = 0; i < DIM / 4; ++i) o[DIM / 4 + i] = add_whole(o[DIM / 4 + i], weight[i / 2 % 2], read[1][i]);
  return header;
}
