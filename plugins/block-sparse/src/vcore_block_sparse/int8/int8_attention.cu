// Attention in 8-bit integers on Hopper, dense or under a mask between tiles.

#include "int8_steps.cuh"

// With one tile there are no `starts` or `runs`. `mask`, `gate` and `coarse` may be null too.
// Its keys may be cut into `parts`. Each then has its own `out`, and in `logs` the base-2 log of each row's sum.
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

DEVICE void load(const Inputs& in, int team) {
  const int lane = threadIdx.x % 32;
  for (u32 j = 0;; ++j) {
    const int job = __shfl_sync(~0u, lane == 0 ? atomicAdd(in.counter, 1) : 0, 0);
    Stage stage(team, j);
    int filled = 0;
    auto publish = [&](int flag) {
      if (lane == 0) stage.publish(job < in.jobs ? job : -1, filled, flag);
    };
    wait(stage.empty(), 1 - stage.parity);
    if (job >= in.jobs) return publish(LAST);

    const Run run(in, job);
    const int head = run.both;
    const i64 row = i64(head / in.heads * in.batch_rows + head % in.heads * in.head_rows + run.tile) * in.tiles;
    _Pragma("unroll 1") for (int first = 0; first < in.tiles; first += 32) {
      const int tile = min(first + lane, in.tiles - 1);
      const int start = in.starts ? in.starts[tile] : in.granules * run.part / in.parts;
      const int end = in.starts ? in.starts[tile + 1] : in.granules * (run.part + 1) / in.parts;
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
          if (lane == 0) stage.fill(in, at, count, filled);
          from += count, filled += count;
        }
      }
    }
    publish(LAST);
    __syncwarp();
  }
}

DEVICE void store(const Inputs& in, int job, const float (&o)[DIM / 2], const float (&peak)[2], const float (&total)[2]) {
  const Run run(in, job);
  const int quad = threadIdx.x % 4, both = run.both, batch = both / in.heads, head = both % in.heads;
  const float4* ranges = (const float4*)in.v_ranges + both * (DIM / 2) + quad;
  const u32* pooled = in.coarse + ((i64(batch) * in.tiles + run.tile) * in.heads + head) * (DIM / 2) + quad;
  UNROLL for (int r = 0; r < 2; ++r) {
    const float sum = row_sum(total[r]), any = sum != 0, inverse = any ? 1 / sum : 0;
    if (own_row(r) >= run.rows) continue;
    const i64 row = (i64(batch * in.parts + run.part) * in.queries + run.start + own_row(r)) * in.heads + head;
    const i64 word = row * (DIM / 2) + quad;
    if (in.logs && quad == 0) in.logs[row] = peak[r] + log2f(sum);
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

extern "C" __global__ void __launch_bounds__(THREADS, 1) int8_attention(const __grid_constant__ Inputs in) {
  init_barriers();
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
    fetch_queries(in, Run(in, job), group, queries, q_scale);
    while (step(Stage(team, j++), queries, q_scale, o, peak, total) < LAST) {}
    store(in, job, o, peak, total);
  }
}
