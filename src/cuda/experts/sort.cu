// Sorts the slots by expert, and converts the tokens into the first GEMM's input.
//
// CTAs need no communication: each counts all slots for itself, which tells it the rows of its own
// run of tokens. The last one also writes the experts' ends and both GEMMs' tiles.
#include "core/divisor.hpp"
#include "cuda/experts/rows.cuh"

namespace ng::portable {
namespace {

// The larger CTA is only for many slots, since the smaller leaves room for the first GEMM's.
constexpr int kThreads = 512;
constexpr int kMaxThreads = 1024;
constexpr int kIdsInFlight = 4;
constexpr int kRowsInFlight = 8;

// A unit is what is converted at once: a token, or where `converts_each_slot`, a slot.
struct Sorting {
  ExpertsProblem problem;
  Divisor top_k;
  Divisor units_per_token;
  int rows_per_unit;
  int tokens_per_block;
  int row_team;  // The threads that share a unit under Scaling::kRow.
  bool whole_chunks;

  __device__ int64_t id_of(int slot) const {
    return load_index(problem.ids, slot / top_k, slot % top_k);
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
    return scales.or_one(scales.stride == 0 ? 0 : max(problem.expert_of(id_of(unit)), 0));
  }

  template <Scaling kScaling>
  __device__ void store(const Converted<kScaling>& converted, int unit, int col) const {
    if (problem.sources != nullptr) return converted.store(unit, col);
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
        if (row != kNoRow) converted.store(row, col);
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
    if (blockIdx.x != gridDim.x - 1) continue;
    if (exists) problem.ends[expert] = start + count;
    list_tiles(problem.gate_up, {expert, start, count}, gate_up_tiles);
    list_tiles(problem.down, {expert, start, count}, down_tiles);
  }
}

__device__ __forceinline__ void assign_rows(const Sorting& job, int first_slot, int end_slot,
                                            int* cursors) {
#pragma unroll 1
  for (int slot = first_slot + threadIdx.x; slot < end_slot; slot += blockDim.x) {
    const int expert = job.problem.expert_of(job.id_of(slot));
    const int row = expert == kNoGroup ? kNoRow : atomicAdd(cursors + expert, 1);
    job.problem.rows[slot] = row;
    if (row != kNoRow) job.problem.record_row(row, slot / job.top_k, expert);
  }
}

// The whole CTA calls it, with zeros in `counters`, and may then read its own slots' rows.
__device__ __forceinline__ void sort(const Sorting& job, int first_token, int end_token,
                                     int* counters) {
  const ExpertsProblem& problem = job.problem;
  int* later = counters + problem.experts;
  count_slots(job, first_token * problem.top_k, counters, later);
  __syncthreads();
  place_experts(problem, counters, later);
  __syncthreads();
  assign_rows(job, first_token * problem.top_k, end_token * problem.top_k, counters);
  __syncthreads();
}

// A turn's chunks, which are loaded while the turn before is converted, or the slots are sorted.
template <ng_dtype kType>
struct Turn {
  static constexpr int kChunks = kType == NG_FLOAT32 ? 1 : 2;

  Spot spots[kChunks];
  Chunk<kType> chunks[kChunks];

  __device__ Turn(const Sorting& job, Walk<kGroupTeam>& walk, unsigned end_unit) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      spots[i] = walk.next();
      chunks[i] = job.load<kType>(spots[i], spots[i].row < end_unit);
    }
  }

  // Whole warps call it. Returns false once the warp has nothing left.
  template <Scaling kScaling>
  __device__ bool convert(const Sorting& job, unsigned end_unit) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const auto [unit, col] = spots[i];
      const bool exists = unit < end_unit;
      if (!__any_sync(kWholeWarp, exists)) return false;
      const Converted<kScaling> converted(
          job.problem.gate_up, job.weighted(chunks[i], exists ? unit : 0),
          kScaling == Scaling::kGiven ? job.given_scale(exists ? unit : 0) : 1);
      if (exists && col < job.problem.hidden()) job.store(converted, unit, col);
    }
    return true;
  }
};

template <ng_dtype kType, Scaling kScaling>
__global__ void __launch_bounds__(kMaxThreads)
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

  if constexpr (kScaling == Scaling::kRow) {
    const int teams = blockDim.x / job.row_team;
    int unit = first_unit + threadIdx.x / job.row_team;
    ptx::follow_earlier_grid(successor);
    sort(job, first_token, end_token, counters);
#pragma unroll 1
    for (; unit < end_unit; unit += teams) {
      const auto load = [&](int col) {
        return job.weighted(job.load<kType>({static_cast<unsigned>(unit), col}, true), unit);
      };
      quantize_row(problem.gate_up, job.row_team, load,
                   [&](const auto& converted, int col) { job.store(converted, unit, col); });
    }
  } else {
    Walk<kGroupTeam> walk(first_unit, problem.hidden(), threadIdx.x, blockDim.x);
    ptx::follow_earlier_grid(successor);
    Turn<kType> next(job, walk, end_unit);
    sort(job, first_token, end_token, counters);
#pragma unroll 1
    while (true) {
      const Turn<kType> turn = next;
      next = Turn<kType>(job, walk, end_unit);
      if (!turn.template convert<kScaling>(job, end_unit)) break;
    }
  }
}

}  // namespace

Status sort_slots(const ExpertsProblem& problem, const Launch& launch) {
  // Unless it is alone, the last CTA has no tokens, since listing the tiles takes it as long.
  const int sms = launch.target.sms();
  const int tokens_per_block = ceil_div(problem.tokens, std::max(sms - 1, 1));
  const int threads = problem.slots() > kIdsInFlight * kThreads ? kMaxThreads : kThreads;
  const cuda::Grid grid{std::min(ceil_div(problem.tokens, tokens_per_block) + 1, sms), threads,
                        2 * problem.experts * static_cast<int>(sizeof(int))};
  const int units_per_token = problem.converts_each_slot() ? problem.top_k : 1;
  constexpr int kUnitsForWarps = 8;
  const Sorting job{problem,
                    Divisor(problem.top_k),
                    Divisor(units_per_token),
                    problem.top_k / units_per_token,
                    tokens_per_block,
                    tokens_per_block * units_per_token < kUnitsForWarps ? threads : 32,
                    has_whole_chunks(problem.x, problem.hidden())};
  return with_value_type(problem.x.dtype, [&](auto type) {
    return with_scaling(problem.gate_up.scaling, [&](auto scaling) {
      return cuda::launch_kernel<sort_kernel<decltype(type)::value, scaling()>>(grid, launch, job);
    });
  });
}

}  // namespace ng::portable
