// The expert layer's three kernels. In each, a thread moves chunks of eight neighbouring elements,
// and 16 threads share a scale.
//
// Routing needs no communication between blocks: each counts all slots for itself, which tells it
// the rows of its own run of tokens. The last block also writes the experts' ends and the tiles.
#include "cuda/experts/steps.hpp"

#include "core/divisor.hpp"
#include "core/epilogue.hpp"
#include "cuda/common/block_scan.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/chunk.cuh"

namespace ng::portable {
namespace {

constexpr int kScaleThreads = kScaleBlock / kChunk;
constexpr int kWarpCols = 32 * kChunk;
constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 16;

// Routing takes the larger block only where counting is most of its work, since the smaller one
// leaves room for the first product's block beside it.
constexpr int kRouteThreads = 512;
constexpr int kMaxRouteThreads = 1024;
constexpr int kIdsInFlight = 4;
constexpr int kRowsInFlight = 8;

// A piece is a warp's 256 columns of one row.
struct Piece {
  int row;
  int col;  // Of this thread's chunk, which may lie past the end of the row.

  __device__ Piece(int64_t index, int cols) {
    const int per_row = ceil_div(cols, kWarpCols);
    row = static_cast<int>(index / per_row);
    col = static_cast<int>(index - int64_t{row} * per_row) * kWarpCols + threadIdx.x % 32 * kChunk;
  }

  __host__ __device__ static int64_t count(int rows, int cols) {
    return int64_t{rows} * ceil_div(cols, kWarpCols);
  }
};

template <class Body>
__device__ __forceinline__ void for_each_piece(int rows, int cols, Body body) {
  constexpr int kWarps = kThreads / 32;
#pragma unroll 1
  for (int64_t index = blockIdx.x * kWarps + threadIdx.x / 32; index < Piece::count(rows, cols);
       index += gridDim.x * kWarps) {
    body(Piece(index, cols));
  }
}

// Elements from `cols` on read as 0. `whole` says that the rows are made of aligned chunks.
template <ng_dtype kType>
__device__ __forceinline__ Chunk<kType> load_chunk(const Matrix& matrix, Piece at, int cols,
                                                   bool whole) {
  Chunk<kType> chunk;
  const auto* from = matrix.at<typename Chunk<kType>::Element>(0, at.row, at.col);
  if (whole) {
    if (at.col < cols) chunk.load_whole(from);
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (at.col + i < cols) chunk.insert(i, from[i * matrix.col_stride]);
    }
  }
  return chunk;
}

// A chunk's codes and their scale. Whole warps construct it.
struct Quantized {
  Chunk<NG_FLOAT8_E4M3> codes;
  float scale;

  template <ng_dtype kType>
  __device__ explicit Quantized(const Chunk<kType>& values) {
    const Chunk<kType> chunks[] = {values};
    scale = activation_scale(team_max(amax_of(chunks), kScaleThreads));
    const Scaler scaler(scale);
    codes = convert<NG_FLOAT8_E4M3>(values, [&](float value) { return scaler.divide(value); });
  }

  __device__ void store(const ExpertProduct& product, int row, int col) const {
    if (col >= product.k) return;
    codes.store_whole(product.codes.at<uint8_t>(0, row, col));
    if (col % kScaleBlock == 0) *product.scales.at<float>(0, row, col / kScaleBlock) = scale;
  }
};

struct Routing {
  ExpertsProblem problem;
  Divisor top_k;
  int tokens_per_block;
  bool whole_chunks;

  __device__ int expert_of(int slot) const { return problem.expert_of(slot / top_k, slot % top_k); }
};

// Counts each expert's slots before `first_slot` into `earlier`, and the rest into `later`.
__device__ void count_slots(const Routing& job, int first_slot, int* earlier, int* later) {
  const int slots = job.problem.slots();
#pragma unroll 1
  for (int first = threadIdx.x; first < slots; first += kIdsInFlight * blockDim.x) {
    int experts[kIdsInFlight];
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      experts[i] = job.expert_of(min(first + i * static_cast<int>(blockDim.x), slots - 1));
    }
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
__device__ void place_experts(const ExpertsProblem& problem, int* cursors, const int* later) {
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

// One warp gives the slots their rows, in order.
__device__ void assign_rows(const Routing& job, int first_slot, int end_slot, int* cursors) {
  const unsigned lower_lanes = (1U << threadIdx.x) - 1;
#pragma unroll 1
  for (int first = first_slot; first < end_slot; first += 32) {
    const int slot = first + threadIdx.x;
    const int expert = slot < end_slot ? job.expert_of(slot) : kNoGroup;
    const unsigned peers = __match_any_sync(kWholeWarp, expert);
    const int row = expert == kNoGroup ? kNoRow : cursors[expert] + __popc(peers & lower_lanes);
    if (slot < end_slot) job.problem.rows[slot] = row;
    __syncwarp();
    if (expert != kNoGroup && peers >> threadIdx.x == 1) cursors[expert] = row + 1;
    __syncwarp();
  }
}

template <ng_dtype kType>
__global__ void __launch_bounds__(kMaxRouteThreads)
    route_kernel(const Routing job, const ptx::Successor successor) {
  extern __shared__ int counters[];
  const ExpertsProblem& problem = job.problem;
  int* cursors = counters;
  int* later = counters + problem.experts;
  for (int i = threadIdx.x; i < 2 * problem.experts; i += blockDim.x) counters[i] = 0;
  const auto token_of = [&](int64_t block) {
    return static_cast<int>(min(block * job.tokens_per_block, int64_t{problem.tokens}));
  };
  const int first_token = token_of(blockIdx.x);
  const int end_token = token_of(blockIdx.x + 1);
  const int64_t end_piece = Piece::count(end_token, problem.hidden());
  int64_t index = Piece::count(first_token, problem.hidden()) + threadIdx.x / 32;
  Piece next(index, problem.hidden());
  __syncthreads();
  ptx::follow_earlier_grid(successor);

  // Each piece is loaded a turn early, and the first while the slots are sorted.
  const auto load_next = [&] {
    return load_chunk<kType>(problem.x, next, index < end_piece ? problem.hidden() : 0,
                             job.whole_chunks);
  };
  Chunk<kType> loaded = load_next();
  count_slots(job, first_token * problem.top_k, cursors, later);
  __syncthreads();
  place_experts(problem, cursors, later);
  __syncthreads();
  if (threadIdx.x < 32) {
    assign_rows(job, first_token * problem.top_k, end_token * problem.top_k, cursors);
  }
  __syncthreads();

#pragma unroll 1
  while (index < end_piece) {
    const Piece piece = next;
    const Chunk<kType> values = loaded;
    index += blockDim.x / 32;
    next = Piece(index, problem.hidden());
    loaded = load_next();
    const Quantized quantized(values);
    const int32_t* rows = problem.rows + piece.row * problem.top_k;
#pragma unroll 1
    for (int first = 0; first < problem.top_k; first += 32) {
      const int choice = first + threadIdx.x % 32;
      const int own = choice < problem.top_k ? rows[choice] : kNoRow;
#pragma unroll 2
      for (int lane = 0; lane < min(32, problem.top_k - first); ++lane) {
        const int row = __shfl_sync(kWholeWarp, own, lane);
        if (row != kNoRow) quantized.store(problem.gate_up, row, piece.col);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    activate_kernel(const ExpertsProblem problem, const ptx::Successor successor) {
  const int cols = problem.intermediate();
  const Matrix& gates = problem.gate_up.out;
  Matrix ups = gates;
  ups.data = gates.at<uint16_t>(0, 0, cols);
  const bool whole = cols % kChunk == 0;
  ptx::follow_earlier_grid(successor);

  for_each_piece(problem.ends[problem.experts - 1], cols, [&](const Piece& piece) {
    const auto gate = load_chunk<NG_BFLOAT16>(gates, piece, cols, whole);
    const auto up = load_chunk<NG_BFLOAT16>(ups, piece, cols, whole);
    Chunk<NG_FLOAT32> values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values.insert(i, float_to_bits(swiglu(gate.value(i), up.value(i))));
    }
    Quantized(values).store(problem.down, piece.row, piece.col);
  });
}

// Adds a token's choices from `first` on, as many as can have their loads in flight together. Lane
// i looks up choice i for the warp. The rows of the second product are padded to whole chunks.
__device__ __forceinline__ void add_choices(const ExpertsProblem& problem, const Piece& piece,
                                            int first, float (&sums)[kChunk]) {
  const int choice = min(first + static_cast<int>(threadIdx.x % kRowsInFlight), problem.top_k - 1);
  const int own_row = problem.rows[piece.row * problem.top_k + choice];
  const float own_weight = load_float(problem.weights, 0, piece.row, choice);
  Chunk<NG_BFLOAT16> values[kRowsInFlight];
  float weights[kRowsInFlight];
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) {
    const int row = __shfl_sync(kWholeWarp, own_row, i);
    const float weight = __shfl_sync(kWholeWarp, own_weight, i);
    const bool used = first + i < problem.top_k && row != kNoRow && piece.col < problem.hidden();
    weights[i] = used ? weight : 0;
    if (used) values[i].load_whole(problem.down.out.at<uint16_t>(0, row, piece.col));
  }
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) sums[j] += rounded_product(weights[i], values[i].value(j));
  }
}

template <ng_dtype kType>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const ExpertsProblem problem, bool whole, const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  for_each_piece(problem.tokens, problem.hidden(), [&](const Piece& piece) {
    float sums[kChunk] = {};
#pragma unroll 1
    for (int first = 0; first < problem.top_k; first += kRowsInFlight) {
      add_choices(problem, piece, first, sums);
    }
    Chunk<NG_FLOAT32> wide;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) wide.insert(i, float_to_bits(sums[i]));
    const auto rounded = convert<kType>(wide, [](float sum) { return sum; });
    auto* to = problem.out.at<typename Chunk<kType>::Element>(0, piece.row, piece.col);
    if (whole) {
      if (piece.col < problem.hidden()) rounded.store_whole(to);
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (piece.col + i < problem.hidden()) to[i * problem.out.col_stride] = rounded.element(i);
    }
  });
}

bool has_whole_chunks(const Matrix& matrix, int cols) {
  return matrix.col_stride == 1 && cols % kChunk == 0 && is_aligned(matrix.data, 16) &&
         matrix.row_stride * element_bytes(matrix.dtype) % 16 == 0;
}

cuda::Grid grid_for(int rows, int cols, const Target& target) {
  const int64_t blocks = ceil_div(Piece::count(rows, cols), kThreads / 32);
  return {cuda::blocks_for(std::min<int64_t>(blocks, kBlocksPerSm * target.sms()), target),
          kThreads};
}

Status route(const ExpertsProblem& problem, const Launch& launch) {
  // Unless it is alone, the last block has no tokens, since listing the tiles takes it as long.
  const int sms = launch.target.sms();
  const int tokens_per_block = ceil_div(problem.tokens, std::max(sms - 1, 1));
  const cuda::Grid grid{
      std::min(ceil_div(problem.tokens, tokens_per_block) + 1, sms),
      problem.slots() > kIdsInFlight * kRouteThreads ? kMaxRouteThreads : kRouteThreads,
      2 * problem.experts * static_cast<int>(sizeof(int))};
  const Routing job{problem, Divisor(problem.top_k), tokens_per_block,
                    has_whole_chunks(problem.x, problem.hidden())};
  return with_value_type(problem.x.dtype, [&](auto type) {
    return cuda::launch_kernel<route_kernel<type()>>(grid, launch, job);
  });
}

Status activate(const ExpertsProblem& problem, const Launch& launch) {
  const cuda::Grid grid = grid_for(problem.slots(), problem.intermediate(), launch.target);
  return cuda::launch_kernel<activate_kernel>(grid, launch, problem);
}

Status combine(const ExpertsProblem& problem, const Launch& launch) {
  const cuda::Grid grid = grid_for(problem.tokens, problem.hidden(), launch.target);
  const bool whole = has_whole_chunks(problem.out, problem.hidden());
  return with_value_type(problem.out.dtype, [&](auto type) {
    return cuda::launch_kernel<combine_kernel<type()>>(grid, launch, problem, whole);
  });
}

}  // namespace

ExpertSteps expert_steps() { return {route, activate, combine}; }

}  // namespace ng::portable
