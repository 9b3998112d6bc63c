// The LoRA expand: out[t, c] += scaling * x[t, slice] . weights[slot, c, :rank].
//
// A block puts all that an item reads in flight at once: a strip of the weights, the tile's part of
// x, and the old outputs. The other blocks of the SM hide the wait. Warps then take pieces of 16
// rows by 64 columns, with the columns so ordered that a lane updates 16 bytes at a time.
//
// Strips start at multiples of their width, and so stay aligned whatever the slices are. One that
// holds parts of several slices is done once for each.
#include <bit>
#include <type_traits>
#include <utility>

#include "cuda/common/epilogue.cuh"
#include "cuda/launch.cuh"
#include "cuda/lora/operands.cuh"
#include "cuda/lora/walker.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable::lora {
namespace {

constexpr int kWarpRows = ExpandLayout::kWarpRows;
constexpr int kWarpColumns = ExpandLayout::kWarpColumns;

// The layout's figures, which a block would otherwise work out before its first load.
struct Places {
  int pitch;
  int weight_group;  // From one group of 8 rows of the weights to the next.
  int x;
  int old;
  int old_pitch;
  int columns_shift;
};

struct Params {
  Schedule schedule;
  Places places;
  Access weights;
  uint32_t row_bytes;  // Of the weights, if they are chunks and it fits; else 0.
  bool x_in_chunks;
  bool out_in_chunks;
  LoraProblem problem;
};

// The part of one slice that lies in an item's strip.
struct Part {
  int first;  // The strip's first column, from which the next two count.
  int begin;
  int end;
};

// A thread's share of rows that have 2 to the power `shift` of chunks: one of every `step`-th row.
struct Share {
  int chunk;
  int row;
  int step;

  __device__ __forceinline__ explicit Share(int shift)
      : chunk(threadIdx.x & ((1 << shift) - 1)),
        row(threadIdx.x >> shift),
        step(kThreads >> shift) {}
};

// At most 16 threads share a row of the weights, so that a thread's rows are a multiple of 8 apart.
constexpr int kMostQuickRank = 16 * kChunk;

// This and the next two are for aligned rows of whole chunks.
__device__ __forceinline__ void copy_strip(const Places& places, const uint16_t* weights,
                                           uint32_t row_bytes, int rows, int rank) {
  const Share share(shift_to(chunks_of(rank)));
  if (share.chunk >= chunks_of(rank)) return;
  const bool zeros = share.chunk * kChunk >= rank;
  const unsigned first = share.row;
  const char* const source =
      reinterpret_cast<const char*>(weights) + (zeros ? 0 : 16U * share.chunk);
  uint32_t place = address_of(shared) + first * places.pitch + first / 8 * ExpandLayout::kSkew +
                   16 * share.chunk;
  const int place_step = static_cast<unsigned>(share.step) / 8 * places.weight_group;
#pragma unroll 1
  for (int row = share.row; row < rows;) {
#pragma unroll
    for (int i = 0; i < 4; ++i, row += share.step, place += place_step) {
      const char* const line = source + uint64_t{static_cast<unsigned>(row)} * row_bytes;
      if (row < rows) ptx::cp_async_16_or_zeros(place, line, zeros);
    }
  }
}

__device__ __forceinline__ void copy_x(const Places& places, const Rows& starts, int first,
                                       int rows, int rank) {
  const Share share(shift_to(chunks_of(rank)));
  if (share.chunk >= chunks_of(rank)) return;
  const bool zeros = share.chunk * kChunk >= rank;
  const unsigned column = first + (zeros ? 0 : share.chunk * kChunk);
#pragma unroll 1
  for (int row = share.row; row < rows; row += share.step) {
    const uint16_t* const start = starts.x[row];
    if (start == nullptr) continue;
    ptx::cp_async_16_or_zeros(address_of(shared) + places.x + row * places.pitch + 16 * share.chunk,
                              start + column, zeros);
  }
}

__device__ __forceinline__ void copy_old(const Places& places, const Rows& starts, const Part& part,
                                         int rows) {
  const Share share(places.columns_shift - 3);
  if (share.chunk * kChunk >= part.end) return;
  const unsigned column = part.first + share.chunk * kChunk;
  uint32_t place =
      address_of(shared) + places.old + share.row * places.old_pitch + 16 * share.chunk;
#pragma unroll 1
  for (int row = share.row; row < rows; row += 4 * share.step) {
    // Past `rows` the table is null, and it has room for a whole turn of this loop.
    const uint16_t* found[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) found[i] = starts.out[row + i * share.step];
#pragma unroll
    for (int i = 0; i < 4; ++i, place += share.step * places.old_pitch) {
      if (found[i] != nullptr) ptx::cp_async_16(place, found[i] + column);
    }
  }
}

__device__ __forceinline__ void load_part(const Params& params, const Rows& starts,
                                          const Item& item, const uint16_t* weights,
                                          const Part& part, int slice) {
  const LoraProblem& problem = params.problem;
  const Places& places = params.places;
  const bool quick_rank = item.rank % kChunk == 0 && item.rank <= kMostQuickRank;
  const bool quick_weights = quick_rank && params.row_bytes > 0;
  if (quick_weights) copy_strip(places, weights, params.row_bytes, part.end, item.rank);
  if (params.out_in_chunks && part.end % kChunk == 0) {
    copy_old(places, starts, part, item.rows);
  } else {
    load_rows(places.old, places.old_pitch, starts.out, part.first, problem.out.col_stride,
              params.out_in_chunks, item.rows, part.end);
  }
  const int packed = slice * item.rank;
  if (quick_rank && params.x_in_chunks) {
    copy_x(places, starts, packed, item.rows, item.rank);
  } else {
    load_rows(places.x, places.pitch, starts.x, packed, problem.x.col_stride,
              params.x_in_chunks && packed % kChunk == 0, item.rows, item.rank);
  }
  // Last, since some of these loads are not asynchronous.
  if (!quick_weights) {
    load_weights({0, places.pitch, ExpandLayout::kSkew, weights, problem.weights.row_stride,
                  problem.weights.col_stride, part.end, item.rank},
                 params.weights);
  }
  ptx::cp_async_commit();
}

// Rounds two updates, adds them to the pair `old`, and rounds again.
template <ng_dtype kDtype>
__device__ __forceinline__ uint32_t add_pair(uint32_t old, float low, float high) {
  using Pair = std::conditional_t<kDtype == NG_BFLOAT16, __nv_bfloat162, __half2>;
  using Raw = std::conditional_t<kDtype == NG_BFLOAT16, __nv_bfloat162_raw, __half2_raw>;
  const Pair update = std::bit_cast<Raw>(round_pair<kDtype>(low, high));
  return std::bit_cast<uint32_t>(Raw(__hadd2(Pair(std::bit_cast<Raw>(old)), update)));
}

// For a piece that is unaligned or straddles an edge: a lane's two chunks of a row, from `column`
// on. `values` are in shared memory.
__device__ __forceinline__ void store_elements(uint16_t* start, int64_t stride,
                                               const uint16_t* values, int column,
                                               const Part part) {
#pragma unroll 1
  for (int i = 0; i < 2 * kChunk; ++i) {
    const int each = column + i / kChunk * 32 + i % kChunk;
    if (each >= part.begin && each < part.end) start[(part.first + each) * stride] = values[each];
  }
}

template <ng_dtype kDtype>
__device__ __forceinline__ void update_piece(const Params& params, const Rows& starts,
                                             const Part& part, float scaling, int rank,
                                             int first_row, int first_column) {
  const Places& places = params.places;
  const unsigned lane = threadIdx.x % 32;
  const char* const x = shared + places.x + (first_row + lane % 16) * places.pitch + lane / 16 * 16;
  const unsigned mine = first_column + ExpandLayout::column_of(lane / 16, lane % 8);
  const char* const weights =
      shared + mine * places.pitch + mine / 8 * ExpandLayout::kSkew + lane / 8 % 2 * 16;

  float sums[kWarpColumns / 8][4] = {};
  int k = 0;
#pragma unroll 1
  do {
    uint32_t a[4];
    uint32_t b[kWarpColumns / 16][4];
    ptx::ldmatrix_x4(a, x + 2 * k);
#pragma unroll
    for (int pair = 0; pair < kWarpColumns / 16; ++pair) {
      const int offset = pair / 2 * 4 * places.weight_group +
                         ExpandLayout::column_of(pair % 2 * 2, 0) * places.pitch;
      ptx::ldmatrix_x4(b[pair], weights + offset + 2 * k);
    }
#pragma unroll
    for (int i = 0; i < kWarpColumns / 8; ++i) {
      ptx::mma_m16n8k16<kDtype == NG_BFLOAT16>(sums[i], a, b[i / 2][i % 2 * 2],
                                               b[i / 2][i % 2 * 2 + 1]);
    }
  } while ((k += kStep) < rank);

  const bool whole =
      params.out_in_chunks && first_column >= part.begin && first_column + kWarpColumns <= part.end;
  const unsigned column = first_column + lane % 4 * kChunk;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane / 4;
    uint16_t* const start = starts.out[row];
    if (start == nullptr) continue;
    auto* const line = reinterpret_cast<uint16_t*>(shared + places.old + row * places.old_pitch);
    const auto updated = [&](int group) {
      const uint4 old = *reinterpret_cast<const uint4*>(line + column + 32 * group);
      const auto add = [&](uint32_t pair, int i) {
        const float(&sum)[4] = sums[4 * group + i];
        return add_pair<kDtype>(pair, scaling * sum[2 * half], scaling * sum[2 * half + 1]);
      };
      return uint4{add(old.x, 0), add(old.y, 1), add(old.z, 2), add(old.w, 3)};
    };
    const uint4 left = updated(0);
    const uint4 right = updated(1);
    if (whole) {
      auto* const target = reinterpret_cast<uint4*>(start + (part.first + column));
      __stwb(target, left);
      __stwb(target + 4, right);
    } else {
      *reinterpret_cast<uint4*>(line + column) = left;
      *reinterpret_cast<uint4*>(line + column + 32) = right;
      store_elements(start, params.problem.out.col_stride, line, column, part);
    }
  }
}

template <ng_dtype kDtype>
__global__ __launch_bounds__(kThreads, ExpandLayout::kBlocksPerSm) void expand_kernel(
    const __grid_constant__ Params params, const ptx::Successor successor) {
  __shared__ Walker<true>::Shared walked;
  const LoraProblem& problem = params.problem;
  const int columns_shift = params.places.columns_shift;

  Walker<true> walker(walked, problem, params.schedule, successor);
  walker.for_each_item(blockIdx.x, [&](const Item& item) {
    const int first = item.strip << columns_shift;
    const uint16_t* const weights = problem.weights_of(item.slot, item.head, first);
    bool busy = false;  // Whether a warp may still be reading the tiles.
#pragma unroll 1
    for (int slice = 0; slice < problem.slices; ++slice) {
      const Part part{first, max(walked.slice_starts[slice] - first, 0),
                      min(walked.slice_starts[slice + 1] - first, 1 << columns_shift)};
      if (part.begin >= part.end) continue;
      if (busy) __syncthreads();
      busy = true;
      walker.follow();
      load_part(params, walked.rows, item, weights, part, slice);
      const float scaling = *problem.scalings.at<float>(0, item.slot, slice);
      if (!walker.confirm(item, walker.read_again())) return;
      ptx::cp_async_wait<0>();
      __syncthreads();

      const int shift = columns_shift - shift_to(kWarpColumns);
#pragma unroll 1
      for (int piece = threadIdx.x / 32; (piece >> shift) * kWarpRows < item.rows;
           piece += kWarps) {
        const int column = (piece & ((1 << shift) - 1)) * kWarpColumns;
        if (column >= part.end || column + kWarpColumns <= part.begin) continue;
        update_piece<kDtype>(params, walked.rows, part, scaling, item.rank,
                             (piece >> shift) * kWarpRows, column);
      }
    }
  });
}

}  // namespace

Status expand(const LoraProblem& problem, const Config& config, const Launch& launch) {
  const ExpandLayout layout{config.values[0], config.values[1], problem.depth};
  const Access weights = access_to_weights(problem);
  const bool quick =
      weights == Access::kChunks && std::in_range<uint32_t>(2 * problem.weights.row_stride);
  const Params params{
      .schedule = expand_schedule(problem, layout, launch.target),
      .places = {layout.pitch(), layout.weight_row(8), layout.x(), layout.old(), layout.old_pitch(),
                 std::countr_zero(static_cast<unsigned>(layout.columns))},
      .weights = weights,
      .row_bytes = quick ? static_cast<uint32_t>(2 * problem.weights.row_stride) : 0,
      .x_in_chunks = is_aligned_by(problem.x, kChunk),
      .out_in_chunks = is_aligned_by(problem.out, kChunk),
      .problem = problem};
  const cuda::Grid grid{params.schedule.teams, kThreads, layout.bytes()};
  return problem.x.dtype == NG_BFLOAT16
             ? cuda::launch_kernel<expand_kernel<NG_BFLOAT16>>(grid, launch, params)
             : cuda::launch_kernel<expand_kernel<NG_FLOAT16>>(grid, launch, params);
}

}  // namespace ng::portable::lora
