// Dense attention in 8-bit integers on Hopper, to a cache whose parts each have their own mean key and ranges of values.
//
// A job goes through all the parts, and between two puts its sums into the next one's units. So that the multiprocessors
// finish together, the heads from `whole` on come last, with a job for each part. Their results are merged afterwards.

#include "int8_steps.cuh"

// A head has `slots` frames of `granules`. `partial` and `logs` are [batch, parts, queries, heads - whole, ...].
struct Inputs {
  const uint4* q;
  const float* q_scales;
  const char *k, *v, *notes;
  const float4 *v_ranges, *means;
  u32 *out, *partial;
  float* logs;
  int* counter;
  int jobs, whole_jobs, run_count, heads, whole, queries, slots, granules, parts;
  short bounds[MOST_PARTS][2];
};

struct Run {
  int batch, head, both, start, rows, part, end;
  DEVICE Run(const Inputs& in, int job) {
    const bool is_whole = job < in.whole_jobs;
    const int heads = is_whole ? in.whole : in.heads - in.whole, parts = is_whole ? 1 : in.parts;
    job -= is_whole ? 0 : in.whole_jobs;
    start = job % in.run_count * 64 * GROUPS, rows = min(in.queries - start, 64 * GROUPS), job /= in.run_count;
    part = job % parts, end = is_whole ? in.parts : part + 1, job /= parts;
    batch = job / heads, head = job % heads + (is_whole ? 0 : in.whole), both = batch * in.heads + head;
  }
  DEVICE int slot(const Inputs& in, int part) const { return both * in.slots + in.bounds[part][0]; }
  DEVICE i64 query(const Inputs& in, int r) const { return i64(both) * in.queries + start + min(own_row(r), rows - 1); }
};

// A part's last step is marked LAST, and MORE if the job goes on. The header's third word is the part.
constexpr int MORE = 2 * LAST;

DEVICE void load(const Inputs& in) {
  for (u32 j = 0;;) {
    const int job = atomicAdd(in.counter, 1);
    if (job >= in.jobs) {
      const Stage stage(0, j);
      wait(stage.empty(), 1 - stage.parity);
      return stage.publish(-1, 0, LAST);
    }
    const Run run(in, job);
    _Pragma("unroll 1") for (int part = run.part; part < run.end; ++part) {
      const int end = (run.both * in.slots + in.bounds[part][1]) * in.granules;
      _Pragma("unroll 1") for (int at = run.slot(in, part) * in.granules; at < end; at += STEP) {
        const Stage stage(0, j++);
        wait(stage.empty(), 1 - stage.parity);
        stage.fill(in, at, min(end - at, STEP), 0);
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(stage.header() + 8), "r"(part) : "memory");
        stage.publish(job, min(end - at, STEP), at + STEP < end ? 0 : part + 1 < run.end ? LAST | MORE : LAST);
      }
    }
  }
}

// What the mean key of `slot`, less that of `other` if there is one, would add to a query's logits, before its scale.
DEVICE float product_with_mean(const Inputs& in, i64 query, int slot, int other = -1) {
  float sum = 0;
  _Pragma("unroll 4") for (int i = 0; i < DIM / 16; ++i) {
    const int at = 4 * i + threadIdx.x % 4;
    const char4 q = __ldg((const char4*)in.q + query * (DIM / 4) + at);
    const float4 a = __ldg(in.means + slot * (DIM / 4) + at);
    const float4 b = other < 0 ? float4{} : __ldg(in.means + other * (DIM / 4) + at);
    sum += q.x * (a.x - b.x) + q.y * (a.y - b.y) + q.z * (a.z - b.z) + q.w * (a.w - b.w);
  }
  return row_sum(sum);
}

// From the units of the part before `part` to its own.
DEVICE void convert(const Inputs& in, const Run& run, int part, const float (&q_scale)[2], float (&o)[DIM / 2],
                    float (&peak)[2], const float (&total)[2]) {
  const int from = run.slot(in, part - 1), to = run.slot(in, part);
  const float sum[2] = {row_sum(total[0]), row_sum(total[1])};
  UNROLL for (int r = 0; r < 2; ++r) peak[r] += q_scale[r] * product_with_mean(in, run.query(in, r), from, to);
  UNROLL for (int i = 0; i < DIM / 8; ++i) {
    const int at = 4 * i + threadIdx.x % 4;
    const float4 a = __ldg(in.v_ranges + from * (DIM / 2) + at), b = __ldg(in.v_ranges + to * (DIM / 2) + at);
    UNROLL for (int r = 0; r < 2; ++r) {
      o[4 * i + 2 * r] = (o[4 * i + 2 * r] * a.x + sum[r] * (a.y - b.y)) * (1 / b.x);
      o[4 * i + 2 * r + 1] = (o[4 * i + 2 * r + 1] * a.z + sum[r] * (a.w - b.w)) * (1 / b.z);
    }
  }
}

DEVICE void store(const Inputs& in, const Run& run, const float (&q_scale)[2], const float (&o)[DIM / 2],
                  const float (&peak)[2], const float (&total)[2]) {
  const int quad = threadIdx.x % 4, slot = run.slot(in, run.end - 1);
  const bool is_whole = run.head < in.whole;
  UNROLL for (int r = 0; r < 2; ++r) {
    const float sum = row_sum(total[r]), inverse = 1 / sum;
    const float of_mean = is_whole ? 0 : q_scale[r] * product_with_mean(in, run.query(in, r), slot);
    if (own_row(r) >= run.rows) continue;
    const i64 token = i64(is_whole ? run.batch : run.batch * in.parts + run.part) * in.queries + run.start + own_row(r);
    const i64 row = is_whole ? token * in.heads + run.head : token * (in.heads - in.whole) + run.head - in.whole;
    if (!is_whole && quad == 0) in.logs[row] = peak[r] + log2f(sum) + of_mean;
    u32* out = (is_whole ? in.out : in.partial) + row * (DIM / 2) + quad;
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      const float4 range = __ldg(in.v_ranges + slot * (DIM / 2) + 4 * i + quad);
      out[4 * i] = pack(o[4 * i + 2 * r] * inverse * range.x + range.y, o[4 * i + 2 * r + 1] * inverse * range.z + range.w);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) int8_cache(const __grid_constant__ Inputs in) {
  static_assert(TEAMS == 1, "one thread loads for all");
  init_barriers();
  const int group = warpgroup();
  __syncthreads();
  if (group == WORKERS) {
    give_up_registers<32>();
    if (threadIdx.x % 128 == 0) load(in);
    return;
  }

  take_registers<160>();
  const u32 queries = shared_base() + STAGES * 2 * TILE + group * QUERIES;
  float o[DIM / 2] = {}, peak[2] = {}, total[2] = {}, q_scale[2] = {};
  for (u32 j = 0, header = 0;;) {
    const Stage first(0, j);
    wait(first.full(), first.parity);
    const int job = __shfl_sync(~0u, read_shared(first.header()), 0);
    if (job < 0) return;
    if (header & MORE) {
      convert(in, Run(in, job), read_shared(first.header() + 8), q_scale, o, peak, total);
    } else {
      fetch_queries(in, Run(in, job), group, queries, q_scale);
      UNROLL for (int i = 0; i < DIM / 2; ++i) o[i] = 0;
      peak[0] = peak[1] = -INFINITY, total[0] = total[1] = 0;
    }
    while ((header = step(Stage(0, j++), queries, q_scale, o, peak, total)) < LAST) {}
    if (!(header & MORE)) store(in, Run(in, job), q_scale, o, peak, total);
  }
}
