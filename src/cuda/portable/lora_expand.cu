// The LoRA expand: out[t, c] += scaling * x[t, slice] . weights[slot, c, :rank].
//
// A block puts all that an item reads in flight at once: a strip of the weights, the tile's part of
// x, and the old outputs. The other blocks of the SM hide the wait. Warps then take pieces of 16
// rows by 64 columns, with the columns so ordered that a lane updates 16 bytes at a time.
//
// Strips start at multiples of their width, and so stay aligned whatever the slices are. One that
// holds parts of several slices is done once for each.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/launch.cuh"
#include "cuda/portable/lora_operands.cuh"
#include "cuda/portable/lora_walker.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/ldmatrix.cuh"

namespace ng::portable::lora {
namespace {

constexpr int kWarpRows = ExpandLayout::kWarpRows;
constexpr int kWarpColumns = ExpandLayout::kWarpColumns;

struct Params {
  Schedule schedule;
  ExpandLayout layout;
  Access weights;
  bool x_in_chunks;
  bool out_in_chunks;
  LoraProblem problem;
};

extern __shared__ __align__(128) char shared[];

// The part of one slice that lies in an item's strip.
struct Part {
  int first;  // The strip's first column, from which the next two count.
  int begin;
  int end;
  float scaling;
};

// Rounds two updates, adds them to the pair `old`, and rounds again.
template <ng_dtype kDtype>
__device__ __forceinline__ uint32_t add_pair(uint32_t old, float low, float high) {
  if constexpr (kDtype == NG_BFLOAT16) {
    const __nv_bfloat162_raw pair{static_cast<uint16_t>(old), static_cast<uint16_t>(old >> 16)};
    const __nv_bfloat162_raw sum = __hadd2(__nv_bfloat162(pair), __floats2bfloat162_rn(low, high));
    return sum.x | uint32_t{sum.y} << 16;
  } else {
    const __half2_raw pair{static_cast<uint16_t>(old), static_cast<uint16_t>(old >> 16)};
    const __half2_raw sum = __hadd2(__half2(pair), __floats2half2_rn(low, high));
    return sum.x | uint32_t{sum.y} << 16;
  }
}

// For a chunk that is unaligned or straddles an edge. `values` are in shared memory.
__device__ __noinline__ void store_elements(uint16_t* target, int64_t stride,
                                            const uint16_t* values, int begin, int end) {
#pragma unroll 1
  for (int i = max(begin, 0); i < min(end, kChunk); ++i) target[i * stride] = values[i];
}

template <ng_dtype kDtype>
__device__ __forceinline__ void update_piece(const Params& params, const RowOffsets& offsets,
                                             const Part& part, int rank, int first_row,
                                             int first_column) {
  const ExpandLayout& layout = params.layout;
  const int lane = threadIdx.x % 32;
  const char* const x =
      shared + layout.x() + (first_row + lane % 16) * layout.pitch() + lane / 16 * 16;
  const char* const weights =
      shared + layout.weight_row(first_column + ExpandLayout::column_of(lane / 16, lane % 8)) +
      lane / 8 % 2 * 16;

  float sums[kWarpColumns / 8][4] = {};
#pragma unroll 1
  for (int k = 0; k < rank; k += kStep) {
    uint32_t a[4];
    uint32_t b[kWarpColumns / 16][4];
    ptx::ldmatrix_x4(a, x + 2 * k);
#pragma unroll
    for (int pair = 0; pair < kWarpColumns / 16; ++pair) {
      const int column = pair / 2 * 32 + ExpandLayout::column_of(pair % 2 * 2, 0);
      ptx::ldmatrix_x4(b[pair], weights + layout.weight_row(column) + 2 * k);
    }
#pragma unroll
    for (int i = 0; i < kWarpColumns / 8; ++i) {
      mma<kDtype>(sums[i], a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
  }

  const Matrix& out = params.problem.out;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane / 4;
    const int64_t offset = offsets.out[row];
    if (offset < 0) continue;
#pragma unroll
    for (int group = 0; group < kWarpColumns / 32; ++group) {
      const int column = first_column + 32 * group + lane % 4 * kChunk;
      char* const place = shared + layout.old() + row * layout.old_pitch() + 2 * column;
      const auto updated = [&](uint32_t old, int i) {
        const float(&sum)[4] = sums[4 * group + i];
        return add_pair<kDtype>(old, part.scaling * sum[2 * half],
                                part.scaling * sum[2 * half + 1]);
      };
      const uint4 old = *reinterpret_cast<const uint4*>(place);
      const uint4 values{updated(old.x, 0), updated(old.y, 1), updated(old.z, 2),
                         updated(old.w, 3)};
      uint16_t* const line = static_cast<uint16_t*>(out.data) + offset;
      if (params.out_in_chunks && column >= part.begin && column + kChunk <= part.end) {
        *reinterpret_cast<uint4*>(line + part.first + column) = values;
      } else {
        *reinterpret_cast<uint4*>(place) = values;
        store_elements(line + (part.first + column) * out.col_stride, out.col_stride,
                       reinterpret_cast<const uint16_t*>(place), part.begin - column,
                       part.end - column);
      }
    }
  }
}

template <ng_dtype kDtype>
__global__ __launch_bounds__(kThreads, ExpandLayout::kBlocksPerSm) void expand_kernel(
    const __grid_constant__ Params params) {
  __shared__ Walker walker;
  __shared__ RowOffsets offsets;
  __shared__ int slice_starts[kMaxLoraSlices + 1];
  const LoraProblem& problem = params.problem;
  const ExpandLayout& layout = params.layout;
  const int thread = threadIdx.x;
  ptx::follow_earlier_grid();

  const Index entry = problem.offsets.load(thread, thread <= problem.slices);
  const auto publish_slices = [&] {
    if (thread <= problem.slices) slice_starts[thread] = problem.slice_start(thread, entry);
  };
  bool busy = false;  // Whether a warp may still be reading the tiles.
  const auto update = [&](const Item& item) {
    const int first = item.strip * layout.columns;
#pragma unroll 1
    for (int slice = 0; slice < problem.slices; ++slice) {
      const int begin = max(slice_starts[slice] - first, 0);
      const int end = min(slice_starts[slice + 1] - first, layout.columns);
      if (begin >= end) continue;
      const Part part{first, begin, end, *problem.scalings.at<float>(0, item.slot, slice)};
      const Row row = walker.row_of(problem.batch, params.schedule, item, thread);
      if (busy) __syncthreads();
      busy = true;

      const uint16_t* const weights = problem.weights_of(item.slot, item.head, first);
      load_weights({shared, layout.pitch(), ExpandLayout::kSkew, weights,
                    problem.weights.row_stride, problem.weights.col_stride, end, item.rank},
                   params.weights);
      offsets.set(problem, row);
      __syncthreads();
      load_rows(shared + layout.old(), layout.old_pitch(), problem.out.at<uint16_t>(0, 0, first),
                offsets.out, problem.out.col_stride, params.out_in_chunks, item.rows, end);
      const int packed = slice * item.rank;
      load_rows(shared + layout.x(), layout.pitch(), problem.x.at<uint16_t>(0, 0, packed),
                offsets.x, problem.x.col_stride, params.x_in_chunks && packed % kChunk == 0,
                item.rows, item.rank);
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
      __syncthreads();

      const int shift = shift_to(layout.columns / kWarpColumns);
#pragma unroll 1
      for (int piece = thread / 32; (piece >> shift) * kWarpRows < item.rows; piece += kWarps) {
        const int column = (piece & ((1 << shift) - 1)) * kWarpColumns;
        if (column >= end || column + kWarpColumns <= begin) continue;
        update_piece<kDtype>(params, offsets, part, item.rank, (piece >> shift) * kWarpRows,
                             column);
      }
    }
  };
  walker.for_each_item(problem.batch, params.schedule, blockIdx.x, update, publish_slices);
}

}  // namespace

Status expand(const LoraProblem& problem, const Config& config, const Launch& launch) {
  const ExpandLayout layout = expand_layout(problem, config);
  const Params params{.schedule = expand_schedule(problem, layout, launch.target),
                      .layout = layout,
                      .weights = access_to_weights(problem),
                      .x_in_chunks = has_whole_chunks(problem.x),
                      .out_in_chunks = has_whole_chunks(problem.out),
                      .problem = problem};
  const cuda::Grid grid{params.schedule.teams, kThreads, layout.bytes()};
  return problem.x.dtype == NG_BFLOAT16
             ? cuda::launch_kernel<expand_kernel<NG_BFLOAT16>>(grid, launch, params)
             : cuda::launch_kernel<expand_kernel<NG_FLOAT16>>(grid, launch, params);
}

}  // namespace ng::portable::lora
