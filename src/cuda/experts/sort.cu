// Sorts the slots by expert, and converts the tokens into the first GEMM's input.
//
// CTAs need no communication: each counts all slots for itself, which tells it the rows of its own
// run of tokens. The last two also list the tiles of one GEMM each.
//
// At every size the count of instructions sets the time, and not memory.
#include "core/divisor.hpp"
#include "cuda/experts/rows.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace ng::portable {
namespace {

// The larger CTA is only for many slots, since the smaller leaves room for the first GEMM's.
constexpr int kThreads = 512;
constexpr int kMaxThreads = 1024;
constexpr int kIdsInFlight = 4;
constexpr int kRowsInFlight = 8;

// Memory would idle until the first GEMM has read its list. So each CTA asks L2 for a share of the
// weights that the GEMM reads first: those of the first experts that have tokens.
struct Preview {
  const char* weights = nullptr;
  int64_t expert_stride = 0;
  int experts = 0;
  int share = 0;  // The bytes of each.

  // One warp calls it, with a lane for each of the first experts.
  __device__ void start(bool has_tokens) const {
    const unsigned lane = threadIdx.x % 32;
    const int earlier = __popc(__ballot_sync(kWholeWarp, has_tokens) & (1U << lane) - 1);
    if (!has_tokens || earlier >= experts) return;
    ptx::prefetch_bulk_l2(weights + lane * expert_stride + int64_t{share} * blockIdx.x, share);
  }
};

Preview preview_of(const Upcoming& weights, int slots, int64_t blocks) {
  constexpr int kMostSlots = 8192;  // With more, the tokens keep memory busy.
  constexpr int64_t kBytes = 16 << 20;
  constexpr int64_t kMostShare = 1 << 18;
  const int64_t share = std::min(std::min(weights.bytes, kBytes) / blocks, kMostShare) / 128 * 128;
  if (share == 0 || slots > kMostSlots) return {};
  return {static_cast<const char*>(weights.data), weights.group_stride,
          static_cast<int>(std::min<int64_t>(kBytes / (share * blocks), 32)),
          static_cast<int>(share)};
}

// A unit is what is converted at once: a token, or where `converts_each_slot`, a slot.
struct Sorting {
  ExpertsProblem problem;
  Divisor top_k;
  Divisor units_per_token;
  int rows_per_unit;
  int tokens_per_block;
  int row_team;  // The threads that share a unit under Scaling::kRow.
  bool whole_chunks;
  bool has_plain_ids;  // Whole vectors of INT32, in the order of the slots, and no map.
  Preview preview;

  __device__ int64_t id_of(int slot) const {
    return load_index(problem.ids, slot / top_k, slot % top_k);
  }

  __device__ int plain_expert(int32_t id) const {
    const uint32_t expert = static_cast<uint32_t>(id) - problem.first_expert;
    return id >= 0 && expert < problem.experts ? static_cast<int>(expert) : kNoGroup;
  }

  __device__ int expert_at(int slot) const {
    if (has_plain_ids) return plain_expert(static_cast<const int32_t*>(problem.ids.data)[slot]);
    return problem.expert_of(id_of(slot));
  }

  template <ng_dtype kType>
  __device__ Chunk<kType> load(Spot at, bool exists) const {
    const unsigned token = exists ? static_cast<int>(at.row) / units_per_token : 0;
    return load_chunk<kType>(problem.x, {token, at.col}, exists ? problem.hidden() : 0,
                             whole_chunks);
  }

  template <ng_dtype kType>
  __device__ Chunk<kType> weighted(const Chunk<kType>& values, int unit) const {
    if (!problem.weighs_input) return values;
    const float weight = load_float(problem.weights, 0, unit / top_k, unit % top_k);
    return make_chunk<kType>([&](int i) { return rounded_product(values.value(i), weight); });
  }

  __device__ float given_scale(int unit) const {
    const GroupFactors& scales = problem.gate_up.given_scale;
    return scales.or_one(scales.stride == 0 ? 0 : max(expert_at(unit), 0));
  }

  template <class Chunks>
  __device__ void store(const Chunks& converted, int unit) const {
    if (problem.sources != nullptr) return converted.store(unit);
    const int32_t* own = problem.rows + unit * rows_per_unit;
#pragma unroll 1
    for (int first = 0; first < rows_per_unit; first += kRowsInFlight) {
      int rows[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        rows[i] = first + i < rows_per_unit ? own[first + i] : kNoRow;
      }
#pragma unroll
      for (const int row : rows) {
        if (row != kNoRow) converted.store(row);
      }
    }
  }
};

// Counts each expert's slots before `first_slot` into `earlier`, and the rest into `later`.
__device__ __forceinline__ void count_slots(const Sorting& job, int first_slot, int* earlier,
                                            int* later) {
  const int slots = job.problem.slots();
#pragma unroll 1
  for (int first = threadIdx.x; first < slots; first += kIdsInFlight * blockDim.x) {
    int64_t ids[kIdsInFlight];
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      ids[i] = job.id_of(min(first + i * static_cast<int>(blockDim.x), slots - 1));
    }
    int experts[kIdsInFlight];
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) experts[i] = job.problem.expert_of(ids[i]);
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      const int slot = first + i * blockDim.x;
      if (slot < slots && experts[i] != kNoGroup) {
        atomicAdd((slot < first_slot ? earlier : later) + experts[i], 1);
      }
    }
  }
}

// Where `has_plain_ids`, the four from slot `first` on, if there are any.
struct FourIds {
  uint32_t ids[4] = {};

  __device__ void load(const Sorting& job, unsigned first) {
    ptx::ld_global_if(job.has_plain_ids && first < job.problem.slots(), ids,
                      static_cast<const int32_t*>(job.problem.ids.data) + first);
  }
};

// The same count where `has_plain_ids`. `next` has the thread's first.
__device__ __forceinline__ void count_plain_slots(const Sorting& job, FourIds next, int first_slot,
                                                  int* earlier, int* later) {
  const unsigned slots = job.problem.slots();
  const unsigned step = 4 * blockDim.x;
#pragma unroll 1
  for (unsigned first = 4 * threadIdx.x; first < slots; first += step) {
    int experts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) experts[i] = job.plain_expert(next.ids[i]);
    next.load(job, first + step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (experts[i] != kNoGroup)
        atomicAdd((first + i < first_slot ? earlier : later) + experts[i], 1);
    }
  }
}

__device__ __forceinline__ void list_tiles(const ExpertProduct& product, const TokenTile& rows,
                                           BlockScan<Sum>& tiles) {
  if (product.tile_tokens == 0) return;
  const int place = tiles.before(ceil_div(rows.count, product.tile_tokens));
  cut_into_tiles(rows, product.tile_tokens, product.list.tiles + place);
  if (threadIdx.x == 0) product.list.close(tiles.total());
}

// Turns `cursors` from counts of earlier slots into the row of each expert's next one.
__device__ __forceinline__ void place_experts(const ExpertsProblem& problem, int* cursors,
                                              const int* later) {
  BlockScan<Sum> rows;
  BlockScan<Sum> gate_up_tiles;
  BlockScan<Sum> down_tiles;
#pragma unroll 1
  for (int first = 0; first < problem.experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const bool exists = expert < problem.experts;
    const int count = exists ? cursors[expert] + later[expert] : 0;
    const int start = rows.before(count);
    if (exists) cursors[expert] += start;
    if (blockIdx.x + 2 < gridDim.x) continue;
    if (blockIdx.x == gridDim.x - 1)
      list_tiles(problem.gate_up, {expert, start, count}, gate_up_tiles);
    if (blockIdx.x == gridDim.x - 2 || gridDim.x == 1) {
      if (exists) problem.ends[expert] = start + count;
      list_tiles(problem.down, {expert, start, count}, down_tiles);
    }
  }
}

__device__ __forceinline__ void assign_rows(const Sorting& job, int first_slot, int end_slot,
                                            int* cursors) {
#pragma unroll 1
  for (int slot = first_slot + threadIdx.x; slot < end_slot; slot += blockDim.x) {
    const int expert = job.expert_at(slot);
    const int row = expert == kNoGroup ? kNoRow : atomicAdd(cursors + expert, 1);
    job.problem.rows[slot] = row;
    if (row != kNoRow) job.problem.record_row(row, slot / job.top_k, expert);
  }
}

// The whole CTA calls it, with zeros in `counters`, and unless the GEMM gathers may then read its
// own slots' rows.
__device__ __forceinline__ void sort(const Sorting& job, const FourIds& ids, int first_token,
                                     int end_token, int* counters) {
  const ExpertsProblem& problem = job.problem;
  int* later = counters + problem.experts;
  if (job.has_plain_ids) {
    count_plain_slots(job, ids, first_token * problem.top_k, counters, later);
  } else {
    count_slots(job, first_token * problem.top_k, counters, later);
  }
  __syncthreads();
  if (threadIdx.x + 32 >= blockDim.x) {
    // The scan's barrier comes before any write to the counters.
    const int lane = threadIdx.x % 32;
    job.preview.start(lane < problem.experts && counters[lane] + later[lane] != 0);
  }
  place_experts(problem, counters, later);
  if (first_token == end_token) return;
  __syncthreads();
  assign_rows(job, first_token * problem.top_k, end_token * problem.top_k, counters);
  if (problem.sources == nullptr) __syncthreads();
}

// A thread's two chunks of one turn.
template <ng_dtype kType, Scaling kScaling>
struct Turn {
  using Result = Converted<kScaling, 2>;

  Spot at;
  bool exists;
  Chunk<kType> chunks[2];

  __device__ Turn(const Sorting& job, Walk<kScaleBlock, 2>& walk, unsigned end_unit)
      : at(walk.next()), exists(at.row < end_unit) {
    if (Result::kStep != kChunk) at.col -= at.col % kScaleBlock / 2;
    chunks[0] = job.load<kType>(at, exists);
    chunks[1] = job.load<kType>({at.row, at.col + Result::kStep}, exists);
  }

  // Whole warps call it.
  __device__ void convert(const Sorting& job) const {
    const int unit = exists ? at.row : 0;
    const Chunk<kType> values[] = {job.weighted(chunks[0], unit), job.weighted(chunks[1], unit)};
    const Result converted(job.problem.gate_up, values, at.col,
                           kScaling == Scaling::kGiven ? job.given_scale(unit) : 1);
    if (exists && at.col < job.problem.hidden()) job.store(converted, unit);
  }
};

template <ng_dtype kType, Scaling kScaling>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sort_kernel(const __grid_constant__ Sorting job, const ptx::Successor successor) {
  extern __shared__ int counters[];
  const ExpertsProblem& problem = job.problem;
  for (int i = threadIdx.x; i < 2 * problem.experts; i += blockDim.x) counters[i] = 0;
  const auto token_of = [&](int64_t block) {
    return static_cast<int>(min(block * job.tokens_per_block, int64_t{problem.tokens}));
  };
  const int first_token = token_of(blockIdx.x);
  const int end_token = token_of(blockIdx.x + 1);
  const int first_unit = first_token * job.units_per_token.value();
  const int end_unit =
      problem.gate_up.codes.present() ? end_token * job.units_per_token.value() : 0;
  __syncthreads();

  FourIds ids;
  if constexpr (kScaling == Scaling::kRow) {
    const int teams = blockDim.x / job.row_team;
    int unit = first_unit + threadIdx.x / job.row_team;
    ptx::follow_earlier_grid(successor);
    ids.load(job, 4 * threadIdx.x);
    sort(job, ids, first_token, end_token, counters);
#pragma unroll 1
    for (; unit < end_unit; unit += teams) {
      const auto load = [&](int col) {
        return job.weighted(job.load<kType>({static_cast<unsigned>(unit), col}, true), unit);
      };
      quantize_row(problem.gate_up, job.row_team, load,
                   [&](const auto& converted) { job.store(converted, unit); });
    }
  } else {
    // A turn is loaded while the slots are sorted, or the turn before is converted. FP32 has too
    // few registers for the latter.
    Walk<kScaleBlock, 2> walk(first_unit, problem.hidden(), threadIdx.x, blockDim.x);
    ptx::follow_earlier_grid(successor);
    ids.load(job, 4 * threadIdx.x);
    Turn<kType, kScaling> next(job, walk, end_unit);
    sort(job, ids, first_token, end_token, counters);
#pragma unroll 1
    while (__any_sync(kWholeWarp, next.exists)) {
      const auto turn = next;
      if constexpr (kType != NG_FLOAT32) next = {job, walk, static_cast<unsigned>(end_unit)};
      turn.convert(job);
      if constexpr (kType == NG_FLOAT32) next = {job, walk, static_cast<unsigned>(end_unit)};
    }
  }
}

bool has_plain_ids(const ExpertsProblem& problem) {
  const Matrix& ids = problem.ids;
  return ids.dtype == NG_INT32 && !problem.map.present() && ids.col_stride == 1 &&
         (ids.row_stride == problem.top_k || problem.tokens == 1) && problem.slots() % 4 == 0 &&
         is_aligned(ids.data, 16);
}

}  // namespace

Status sort_slots(const ExpertsProblem& problem, const Launch& launch) {
  // Given enough SMs, the last two CTAs have no tokens, since listing the tiles takes them as long.
  const int sms = launch.target.sms();
  const int tokens_per_block = ceil_div(problem.tokens, std::max(sms - 2, 1));
  const int threads = problem.slots() > kIdsInFlight * kThreads ? kMaxThreads : kThreads;
  const cuda::Grid grid{std::min(ceil_div(problem.tokens, tokens_per_block) + 2, sms), threads,
                        2 * problem.experts * static_cast<int>(sizeof(int))};
  const int units_per_token = problem.converts_each_slot() ? problem.top_k : 1;
  constexpr int kUnitsForWarps = 8;
  const Sorting job{problem,
                    Divisor(problem.top_k),
                    Divisor(units_per_token),
                    problem.top_k / units_per_token,
                    tokens_per_block,
                    tokens_per_block * units_per_token < kUnitsForWarps ? threads : 32,
                    has_whole_chunks(problem.x, problem.hidden()),
                    has_plain_ids(problem),
                    preview_of(launch.upcoming, problem.slots(), grid.blocks)};
  return with_value_type(problem.x.dtype, [&](auto type) {
    return with_scaling(problem.gate_up.scaling, [&](auto scaling) {
      return cuda::launch_kernel<sort_kernel<decltype(type)::value, scaling()>>(grid, launch, job);
    });
  });
}

}  // namespace ng::portable
