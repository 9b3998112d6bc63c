// The expert layer's three kernels. In each, a thread moves chunks of eight neighbouring elements,
// which become the input of a GEMM: as 16-bit values, or as FP8 with a scale that 16 threads share,
// or that the whole CTA shares.
//
// Routing needs no communication between blocks: each counts all slots for itself, which tells it
// the rows of its own run of tokens. The last block also writes the experts' ends and the tiles.
#include "cuda/experts/steps.hpp"

#include "core/activation.hpp"
#include "core/divisor.hpp"
#include "core/epilogue.hpp"
#include "cuda/common/block_scan.cuh"
#include "cuda/common/fast_math.cuh"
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

enum class Input : uint8_t { kFp8Blocks, kFp8Rows, kBf16, kF16 };

// The type of both GEMMs' results.
template <Input kInput>
constexpr ng_dtype kResult = kInput == Input::kF16 ? NG_FLOAT16 : NG_BFLOAT16;

// Of this thread's chunk, which may lie past the end of the row.
struct Place {
  int row;
  int col;
};

// A piece is a warp's 256 columns of one row.
struct Piece : Place {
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
__device__ __forceinline__ Chunk<kType> load_chunk(const Matrix& matrix, Place at, int cols,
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

// A chunk of a 16-bit input.
template <ng_dtype kTo>
struct Rounded {
  Chunk<kTo> codes;

  template <ng_dtype kType>
  __device__ explicit Rounded(const Chunk<kType>& values)
      : codes(convert<kTo>(values, [](float value) { return value; })) {}

  __device__ void store(const ExpertProduct& product, int row, int col) const {
    if (col < product.k) codes.store_whole(product.codes.at<uint16_t>(0, row, col));
  }
};

template <Input kInput>
using Converted =
    std::conditional_t<kInput == Input::kFp8Blocks, Quantized, Rounded<kResult<kInput>>>;

// The whole CTA quantises a row under one scale. It calls `load(col)` twice for each chunk, and
// then stores the chunk in each row that `for_each_row` gives to its argument.
template <class Load, class ForEachRow>
__device__ __forceinline__ void quantize_row(const ExpertProduct& product, Load load,
                                             ForEachRow for_each_row) {
  const auto for_each_chunk = [&](auto body) {
#pragma unroll 1
    for (unsigned col = threadIdx.x * kChunk; col < static_cast<unsigned>(product.k);
         col += blockDim.x * kChunk) {
      body(static_cast<int>(col));
    }
  };
  uint32_t amax = 0;
  for_each_chunk([&](int col) {
    const decltype(load(col)) chunks[] = {load(col)};
    amax = max(amax, amax_of(chunks));
  });
  const float scale = activation_scale(team_max(amax, static_cast<int>(blockDim.x)));
  const Scaler scaler(scale);
  for_each_chunk([&](int col) {
    const auto codes =
        convert<NG_FLOAT8_E4M3>(load(col), [&](float value) { return scaler.divide(value); });
    for_each_row([&](int row) {
      codes.store_whole(product.codes.at<uint8_t>(0, row, col));
      if (col == 0) *product.scales.at<float>(0, row, 0) = scale;
    });
  });
}

struct Routing {
  ExpertsProblem problem;
  Divisor top_k;
  int tokens_per_block;
  bool whole_chunks;

  __device__ int64_t id_of(int slot) const {
    return load_index(problem.ids, slot / top_k, slot % top_k);
  }
};

// Counts each expert's slots before `first_slot` into `earlier`, and the rest into `later`.
__device__ void count_slots(const Routing& job, int first_slot, int* earlier, int* later) {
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
    const int expert = slot < end_slot ? job.problem.expert_of(job.id_of(slot)) : kNoGroup;
    const unsigned peers = __match_any_sync(kWholeWarp, expert);
    const int row = expert == kNoGroup ? kNoRow : cursors[expert] + __popc(peers & lower_lanes);
    if (slot < end_slot) job.problem.rows[slot] = row;
    __syncwarp();
    if (expert != kNoGroup && peers >> threadIdx.x == 1) cursors[expert] = row + 1;
    __syncwarp();
  }
}

template <ng_dtype kType>
__device__ __forceinline__ void quantize_tokens(const Routing& job, int first_token,
                                                int end_token) {
  const ExpertsProblem& problem = job.problem;
#pragma unroll 1
  for (int token = first_token; token < end_token; ++token) {
    const auto load = [&](int col) {
      return load_chunk<kType>(problem.x, {token, col}, problem.hidden(), job.whole_chunks);
    };
    quantize_row(problem.gate_up, load, [&](auto store) {
#pragma unroll 1
      for (int choice = 0; choice < problem.top_k; ++choice) {
        const int row = problem.rows[token * problem.top_k + choice];
        if (row != kNoRow) store(row);
      }
    });
  }
}

template <ng_dtype kType, Input kInput>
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

  if constexpr (kInput == Input::kFp8Rows) {
    quantize_tokens<kType>(job, first_token, end_token);
  } else {
#pragma unroll 1
    while (index < end_piece) {
      const Piece piece = next;
      const Chunk<kType> values = loaded;
      index += blockDim.x / 32;
      next = Piece(index, problem.hidden());
      loaded = load_next();
      const Converted<kInput> converted(values);
      const int32_t* rows = problem.rows + piece.row * problem.top_k;
#pragma unroll 1
      for (int first = 0; first < problem.top_k; first += 32) {
        const int choice = first + threadIdx.x % 32;
        const int own = choice < problem.top_k ? rows[choice] : kNoRow;
#pragma unroll 2
        for (int lane = 0; lane < min(32, problem.top_k - first); ++lane) {
          const int row = __shfl_sync(kWholeWarp, own, lane);
          if (row != kNoRow) converted.store(problem.gate_up, row, piece.col);
        }
      }
    }
  }
}

template <Input kInput>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(const ExpertsProblem problem, const ptx::Successor successor) {
  const int cols = problem.intermediate();
  const Matrix& gates = problem.gate_up.out;
  Matrix ups = gates;
  ups.data = gates.at<uint16_t>(0, 0, cols);
  const bool whole = cols % kChunk == 0;
  ptx::follow_earlier_grid(successor);

  const auto load = [&](Place at) {
    const auto gate = load_chunk<kResult<kInput>>(gates, at, cols, whole);
    const auto up = load_chunk<kResult<kInput>>(ups, at, cols, whole);
    Chunk<NG_FLOAT32> values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values.insert(i, float_to_bits(swiglu<cuda::FastMath>(gate.value(i), up.value(i))));
    }
    return values;
  };
  const int rows = problem.ends[problem.experts - 1];
  if constexpr (kInput == Input::kFp8Rows) {
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < rows; index += gridDim.x) {
      const auto row = static_cast<int>(index);
      quantize_row(
          problem.down,
          [&](int col) {
            return load({row, col});
          },
          [&](auto store) { store(row); });
    }
  } else {
    for_each_piece(rows, cols, [&](const Piece& piece) {
      Converted<kInput>(load(piece)).store(problem.down, piece.row, piece.col);
    });
  }
}

// Adds a token's choices from `first` on, as many as can have their loads in flight together. Lane
// i looks up choice i for the warp. The rows of the second product are padded to whole chunks.
template <ng_dtype kRowType>
__device__ __forceinline__ void add_choices(const ExpertsProblem& problem, const Piece& piece,
                                            int first, float (&sums)[kChunk]) {
  const int choice = min(first + static_cast<int>(threadIdx.x % kRowsInFlight), problem.top_k - 1);
  const int own_row = problem.rows[piece.row * problem.top_k + choice];
  const float own_weight = load_float(problem.weights, 0, piece.row, choice);
  Chunk<kRowType> values[kRowsInFlight];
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

template <ng_dtype kType, ng_dtype kRowType>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const ExpertsProblem problem, bool whole, const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  for_each_piece(problem.tokens, problem.hidden(), [&](const Piece& piece) {
    float sums[kChunk] = {};
#pragma unroll 1
    for (int first = 0; first < problem.top_k; first += kRowsInFlight) {
      add_choices<kRowType>(problem, piece, first, sums);
    }
    Chunk<NG_FLOAT32> wide;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) wide.insert(i, float_to_bits(sums[i]));
    const auto rounded = convert<kType>(wide, [&](float sum) { return sum * problem.scale; });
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

// Calls `body` with a std::integral_constant of the format's Input.
template <class Body>
Status with_input(const Format& format, const Body& body) {
  if (format.scales_spans()) return body(std::integral_constant<Input, Input::kFp8Blocks>{});
  if (format.scales_sum()) return body(std::integral_constant<Input, Input::kFp8Rows>{});
  if (format == formats::kBf16) return body(std::integral_constant<Input, Input::kBf16>{});
  return body(std::integral_constant<Input, Input::kF16>{});
}

Status route(const ExpertsProblem& problem, const Launch& launch) {
  // Unless it is alone, the last block has no tokens, since listing the tiles takes it as long.
  const int sms = launch.target.sms();
  const int tokens_per_block = ceil_div(problem.tokens, std::max(sms - 1, 1));
  static_assert(kRouteThreads <= kMaxTeam);
  const bool is_one_team = problem.input.scales_sum();
  const cuda::Grid grid{std::min(ceil_div(problem.tokens, tokens_per_block) + 1, sms),
                        !is_one_team && problem.slots() > kIdsInFlight * kRouteThreads
                            ? kMaxRouteThreads
                            : kRouteThreads,
                        2 * problem.experts * static_cast<int>(sizeof(int))};
  const Routing job{problem, Divisor(problem.top_k), tokens_per_block,
                    has_whole_chunks(problem.x, problem.hidden())};
  return with_value_type(problem.x.dtype, [&](auto type) {
    return with_input(problem.input, [&](auto input) {
      return cuda::launch_kernel<route_kernel<decltype(type)::value, input()>>(grid, launch, job);
    });
  });
}

Status activate(const ExpertsProblem& problem, const Launch& launch) {
  // A row with one scale counts as a piece for each warp of its CTA.
  const int cols = problem.input.scales_sum() ? kThreads * kChunk : problem.intermediate();
  const cuda::Grid grid = grid_for(problem.slots(), cols, launch.target);
  return with_input(problem.input, [&](auto input) {
    return cuda::launch_kernel<activate_kernel<input()>>(grid, launch, problem);
  });
}

Status combine(const ExpertsProblem& problem, const Launch& launch) {
  const cuda::Grid grid = grid_for(problem.tokens, problem.hidden(), launch.target);
  const bool whole = has_whole_chunks(problem.out, problem.hidden());
  return with_value_type(problem.out.dtype, [&](auto type) {
    return problem.result_dtype() == NG_FLOAT16
               ? cuda::launch_kernel<combine_kernel<type(), NG_FLOAT16>>(grid, launch, problem,
                                                                         whole)
               : cuda::launch_kernel<combine_kernel<type(), NG_BFLOAT16>>(grid, launch, problem,
                                                                          whole);
  });
}

}  // namespace

ExpertSteps expert_steps() { return {route, activate, combine}; }

}  // namespace ng::portable
