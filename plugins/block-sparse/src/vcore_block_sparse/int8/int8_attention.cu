// Attention in 8-bit integers on Hopper, dense or under a mask between tiles. granules.py describes the inputs.
//
// A block stays on its multiprocessor and holds TEAMS teams, which take jobs from a counter. A job is up to
// 64 GROUPS queries of one head. One warp of a team walks the mask's row and fills a ring with steps of 8 granules;
// its GROUPS warpgroups take 64 queries each. While one does its softmax, the others have the tensor cores.

constexpr int DIM = 128, STEP = 8, GRANULE = 16 * DIM, TILE = STEP * GRANULE, QUERIES = 64 * DIM;
// Beside a step's keys and values lie its granules' notes, its header and its two barriers.
constexpr int NOTE = 32, SMALL = STEP * NOTE + 32, WORKERS = TEAMS * GROUPS;
static_assert(WORKERS == 3, "the registers are shared out for three");
constexpr float LOG2_255 = 7.99435344f, LOWEST = -1e20f;

// With one tile there are no `starts` or `runs`. `mask`, `gate` and `coarse` may be null too.
// Its keys may be cut into `parts`. Each then has its own `out`, and in `logs` the base-2 log of each row's sum.
// If CACHED, a head has `slots` frames, each with its own ranges and mean key. A part is then `part_slots` of them, which
// are `span` granules and share those, and `out` and `logs` have room for `all_parts`.
struct Inputs {
  const uint4* q;
  const float* q_scales;
  const char *k, *v, *notes;
  const float* v_ranges;
  const unsigned char* mask;
  const int *starts, *runs;
  const u32 *gate, *coarse;
  u32* out;
  float* logs;
  int* counter;
  int jobs, run_count, heads, queries, granules, tiles, batch_rows, head_rows, parts, lead, leading;
  const float4* means;
  int slots, part_slots, span, all_parts;
};

// A job's queries. `both` counts the heads of all batch items. The last tiles often hold text, which sees every key, so
// each head goes backwards, and the last `lead` runs of all heads come first: such a job would otherwise finish alone.
struct Run {
  int both, part, tile, start, rows;
  DEVICE Run(const Inputs& in, int job) {
    const bool leads = job < in.leading;
    const int count = leads ? in.lead : in.run_count - in.lead;
    job -= leads ? 0 : in.leading;
    const int run = (leads ? in.run_count : count) - 1 - job % count;
    both = job / count / in.parts, part = job / count % in.parts;
    if (in.runs) tile = in.runs[3 * run], start = in.runs[3 * run + 1], rows = in.runs[3 * run + 2];
    else tile = 0, start = run * 64 * GROUPS, rows = min(in.queries - start, 64 * GROUPS);
  }
};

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

DEVICE void load(const Inputs& in, int team) {
  const int lane = threadIdx.x % 32;
  for (u32 j = 0;; ++j) {
    const int job = __shfl_sync(~0u, lane == 0 ? atomicAdd(in.counter, 1) : 0, 0);
    Stage stage(team, j);
    int filled = 0;
    auto publish = [&](int flag) {
      if (lane != 0) return;
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};"
                   ::"r"(stage.header()), "r"(job < in.jobs ? job : -1), "r"(filled | flag) : "memory");
      arrive_expecting(stage.full(), filled * (2 * GRANULE + NOTE));
    };
    wait(stage.empty(), 1 - stage.parity);
    if (job >= in.jobs) return publish(LAST);

    const Run run(in, job);
    const int head = run.both;
    const i64 row = i64(head / in.heads * in.batch_rows + head % in.heads * in.head_rows + run.tile) * in.tiles;
    _Pragma("unroll 1") for (int first = 0; first < in.tiles; first += 32) {
      const int tile = min(first + lane, in.tiles - 1);
      const int start = CACHED ? in.span * run.part : in.starts ? in.starts[tile] : in.granules * run.part / in.parts;
      const int end = CACHED ? start + in.span : in.starts ? in.starts[tile + 1] : in.granules * (run.part + 1) / in.parts;
      u32 seen = __ballot_sync(~0u, first + lane < in.tiles && (!in.mask || in.mask[row + tile]));
      _Pragma("unroll 1") for (; seen; seen &= seen - 1) {
        const int owner = __ffs(seen) - 1, to = __shfl_sync(~0u, end, owner);
        _Pragma("unroll 1") for (int from = __shfl_sync(~0u, start, owner); from < to;) {
          // A full step is published only once it is known not to be the last.
          if (filled == STEP) {
            publish(0);
            stage = Stage(team, ++j), filled = 0;
            wait(stage.empty(), 1 - stage.parity);
          }
          const int count = min(to - from, STEP - filled);
          const i64 at = head * in.granules + from;
          if (lane == 0) {
            copy_bytes(stage.keys + filled * GRANULE, in.k + at * GRANULE, count * GRANULE, stage.full());
            copy_bytes(stage.values() + filled * GRANULE, in.v + at * GRANULE, count * GRANULE, stage.full());
            copy_bytes(stage.notes + filled * NOTE, in.notes + at * NOTE, count * NOTE, stage.full());
          }
          from += count, filled += count;
        }
      }
    }
    publish(LAST);
    __syncwarp();
  }
}

// Each thread holds two rows of an accumulator.
DEVICE int own_row(int r) { return threadIdx.x / 32 % (4 * GROUPS) * 16 + threadIdx.x % 32 / 4 + 8 * r; }

// A job's queries go to `tile` with the 128-byte swizzle. Rows past its end repeat the last.
DEVICE void fetch_queries(const Inputs& in, int job, int group, u32 tile, float (&scales)[2]) {
  const Run run(in, job);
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

// What the mean key, which was taken from each of a part's keys, would have added to a query's logits.
DEVICE float logit_of_mean(const Inputs& in, i64 query, int slot) {
  const int quad = threadIdx.x % 4;
  float sum = 0;
  UNROLL for (int i = 0; i < DIM / 16; ++i) {
    const char4 q = __ldg((const char4*)in.q + query * (DIM / 4) + 4 * i + quad);
    const float4 mean = __ldg(in.means + slot * (DIM / 4) + 4 * i + quad);
    sum += q.x * mean.x + q.y * mean.y + q.z * mean.z + q.w * mean.w;
  }
  return row_sum(sum) * in.q_scales[query];
}

DEVICE void store(const Inputs& in, int job, const float (&o)[DIM / 2], const float (&peak)[2], const float (&total)[2]) {
  const Run run(in, job);
  const int quad = threadIdx.x % 4, both = run.both, batch = both / in.heads, head = both % in.heads;
  const int slot = CACHED ? both * in.slots + run.part * in.part_slots : both, parts = CACHED ? in.all_parts : in.parts;
  const float4* ranges = (const float4*)in.v_ranges + slot * (DIM / 2) + quad;
  const u32* pooled = in.coarse + ((i64(batch) * in.tiles + run.tile) * in.heads + head) * (DIM / 2) + quad;
  UNROLL for (int r = 0; r < 2; ++r) {
    const float sum = row_sum(total[r]), any = sum != 0, inverse = any ? 1 / sum : 0;
    const i64 query = i64(both) * in.queries + run.start + min(own_row(r), run.rows - 1);
    const float highest = CACHED ? peak[r] + logit_of_mean(in, query, slot) : peak[r];
    if (own_row(r) >= run.rows) continue;
    const i64 row = (i64(batch * parts + run.part) * in.queries + run.start + own_row(r)) * in.heads + head;
    const i64 word = row * (DIM / 2) + quad;
    if (in.logs && quad == 0) in.logs[row] = highest + log2f(sum);
    u32 gates[DIM / 8], added[DIM / 8];
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      gates[i] = in.gate ? __ldg(in.gate + word + 4 * i) : pack(1, 1);
      added[i] = in.coarse ? __ldg(pooled + 4 * i) : 0;
    }
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      const float4 range = __ldg(ranges + 4 * i);
      const float2 g = unpack(gates[i]), c = unpack(added[i]);
      in.out[word + 4 * i] = pack(o[4 * i + 2 * r] * inverse * range.x + any * range.y + g.x * c.x,
                                  o[4 * i + 2 * r + 1] * inverse * range.z + any * range.w + g.y * c.y);
    }
  }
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

extern "C" __global__ void __launch_bounds__(THREADS, 1) int8_attention(const __grid_constant__ Inputs in) {
  if (threadIdx.x < TEAMS * STAGES) {
    const Stage stage(threadIdx.x / STAGES, threadIdx.x % STAGES);
    barrier_init(stage.full(), 1), barrier_init(stage.empty(), 4 * GROUPS), fence_async();
  }
  const int group = warpgroup();
  __syncthreads();
  if (group == WORKERS) {
    give_up_registers<32>();
    const int team = __shfl_sync(~0u, threadIdx.x / 32 % 4, 0);
    if (team < TEAMS) load(in, team);
    return;
  }

  take_registers<160>();
  const int team = group / GROUPS;
  const u32 queries = shared_base() + TEAMS * STAGES * 2 * TILE + group * QUERIES;
  for (u32 j = 0;;) {
    const Stage first(team, j);
    wait(first.full(), first.parity);
    const int job = __shfl_sync(~0u, read_shared(first.header()), 0);
    if (job < 0) return;
    float o[DIM / 2] = {}, peak[2] = {-INFINITY, -INFINITY}, total[2] = {}, q_scale[2];
    fetch_queries(in, job, group, queries, q_scale);
    while (step(Stage(team, j++), queries, q_scale, o, peak, total) < LAST) {}
    store(in, job, o, peak, total);
  }
}
