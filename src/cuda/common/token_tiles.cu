// Reduces a grouping to a list of tiles. Block 0 finds the runs of rows that share a group, one
// thread to a group or to 64 rows, and places their tiles by a prefix sum. The other blocks, if the
// grouping asks for zeros, write them with one warp to a row.
#include "cuda/common/token_tiles.hpp"

#include "core/formats.hpp"
#include "core/grouping.hpp"
#include "cuda/common/block_scan.cuh"
#include "cuda/common/zero_rows.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::portable {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMinZeroingThreads = 256;
constexpr int kRowsPerThread = 64;
constexpr int kLoadsInFlight = 4;
constexpr int kVectorRows = 4;

struct Listing {
  Grouping grouping;
  TokenTileList list;
  Matrix out;
  int m;
  int n;
  int height;
  int row_vectors;   // The 16-byte vectors in a row of `out`, or 0 if it is not made of them.
  bool zeroes_rows;  // Those of no group.
};

// Zeroes `row_of(i)` for each i below `count`, unless it is negative. Padding comes in runs, so
// neighbouring i go to different blocks.
template <class RowOf>
__device__ void write_zeros(const Listing& job, int64_t count, RowOf row_of) {
  const int first_block = gridDim.x > 1 ? 1 : 0;
  if (blockIdx.x < first_block) return;
  const int blocks = gridDim.x - first_block;
  const int64_t warps = blocks * (blockDim.x / 32);
  const int64_t first = threadIdx.x / 32 * blocks + blockIdx.x - first_block;
  for_each_row(first, warps, count, row_of, [&](int row) {
    if (job.row_vectors > 0) return zero_vectors(job.out, row, job.row_vectors);
    for (int col = threadIdx.x % 32; col < job.n; col += 32) store_float(job.out, 0, row, col, 0);
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    list_groups_kernel(const Listing job, const ptx::Successor successor) {
  __shared__ int2 gaps[kMaxThreads];
  const Grouping& grouping = job.grouping;
  BlockScan<Maximum> limits;
  BlockScan<Sum> tiles;
  ptx::follow_earlier_grid(successor);

#pragma unroll 1
  for (int first = 0; first < grouping.groups; first += blockDim.x) {
    const int group = first + threadIdx.x;
    const int limit = group < grouping.groups ? group_limit(grouping, job.m, group) : 0;
    const int earlier_limit = grouping.layout == GroupLayout::kEnds ? limits.before(limit) : 0;
    const TokenTile rows = group_rows(grouping, job.m, group, limit, earlier_limit);
    const int place = tiles.before(ceil_div(rows.count, job.height));
    if (blockIdx.x == 0) cut_into_tiles(rows, job.height, job.list.tiles + place);
    if (!grouping.zero_gaps) continue;

    // The barriers of the next scan keep these until every warp has read them.
    const TokenTile gap = gap_after(grouping, job.m, rows);
    gaps[threadIdx.x] = {gap.row, gap.count};
    __syncthreads();
    const int64_t groups = min(int64_t{blockDim.x}, grouping.groups - first);
    write_zeros(job, groups * min(grouping.alignment, job.m), [&](int64_t i) {
      const int2 run = gaps[i % groups];
      return i / groups < run.y ? run.x + static_cast<int>(i / groups) : -1;
    });
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) job.list.close(tiles.total());
}

// Neighbouring indices that a thread loads at once.
template <class Index, int kWidth>
struct alignas(sizeof(Index) * kWidth) Indices {
  Index values[kWidth];
};

// Sets a bit for each of the `count` rows from `first` that is the last of its run. One block does
// it all, so it is bound by the instructions for each row.
template <class Index, int kWidth>
__device__ void mark_last_rows(const Listing& job, int first, int count, uint32_t* marks) {
  const Index* rows = job.grouping.index.at<Index>(0, 0, first);
  const int64_t stride = kWidth > 1 ? 1 : job.grouping.index.col_stride;
  const int step = static_cast<int>(blockDim.x) * kWidth;
  const int last = job.m - 1 - first;
#pragma unroll 1
  for (int start = threadIdx.x * kWidth; start < count; start += kLoadsInFlight * step) {
    // The addresses are clamped, not the loads skipped, so that all are in flight together.
    Indices<Index, kWidth> own[kLoadsInFlight];
    Index next[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = min(start + i * step, count - kWidth);
      own[i] = *reinterpret_cast<const Indices<Index, kWidth>*>(rows + row * stride);
      next[i] = rows[min(row + kWidth, last) * stride];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = start + i * step;
      uint32_t bits = 0;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const Index following = j + 1 < kWidth ? own[i].values[j + 1] : next[i];
        bits |= uint32_t{own[i].values[j] != following} << j;
      }
      if (row + kWidth > last) bits |= 1U << (kWidth - 1);
      if (bits != 0 && row < count) atomicOr(marks + row / 32, bits << row % 32);
    }
  }
}

// Visits the runs of a group that end at the rows marked in `ends`, whose bit 0 is `first_row`.
template <class Visit>
__device__ __forceinline__ void for_each_run(const Listing& job, uint64_t ends, int first_row,
                                             int start, Visit visit) {
#pragma unroll 1
  for (; ends != 0; ends &= ends - 1) {
    const int end = first_row + __ffsll(ends);
    const int group = group_of_row(job.grouping, end - 1);
    if (group != kNoGroup) visit(TokenTile{group, start, end - start});
    start = end;
  }
}

template <class Index, int kWidth>
__device__ void list_runs(const Listing& job) {
  __shared__ uint32_t marks[kMaxThreads * kRowsPerThread / 32];
  BlockScan<Maximum> run_ends;
  BlockScan<Sum> tiles;
#pragma unroll 1
  for (int first = 0, count = 0; first < job.m; first += count) {
    count = min(job.m - first, static_cast<int>(blockDim.x) * kRowsPerThread);
    marks[2 * threadIdx.x] = marks[2 * threadIdx.x + 1] = 0;
    __syncthreads();
    mark_last_rows<Index, kWidth>(job, first, count, marks);
    __syncthreads();
    const int own = threadIdx.x * kRowsPerThread;
    const uint64_t ends = marks[own / 32] | uint64_t{marks[own / 32 + 1]} << 32;
    const int first_row = first + min(own, count);

    const int start = run_ends.before(ends == 0 ? 0 : first_row + 64 - __clzll(ends));
    int own_tiles = 0;
    for_each_run(job, ends, first_row, start,
                 [&](const TokenTile& rows) { own_tiles += ceil_div(rows.count, job.height); });
    TokenTile* next = job.list.tiles + tiles.before(own_tiles);
    for_each_run(job, ends, first_row, start,
                 [&](const TokenTile& rows) { next += cut_into_tiles(rows, job.height, next); });
  }
  if (threadIdx.x == 0) job.list.close(tiles.total());
}

template <class Index, int kWidth>
__global__ void __launch_bounds__(kMaxThreads)
    list_rows_kernel(const Listing job, const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  if (blockIdx.x == 0) list_runs<Index, kWidth>(job);
  if (!job.zeroes_rows) return;
  write_zeros(job, job.m, [&](int64_t row) { return row_without_group(job.grouping, row); });
}

int row_vectors(const Matrix& out, int64_t n) {
  const int width = 16 / element_bytes(out.dtype);
  return has_whole_vectors(out, n, width) ? static_cast<int>(n / width) : 0;
}

}  // namespace

Status prepare_token_tiles(const GemmProblem& problem, int height, void* scratch,
                           const Launch& launch, TokenTileList& list, bool zeroes_rows) {
  const Grouping& grouping = problem.grouping;
  list = grouping.list;
  if (!grouping.present() || list.size != nullptr) return {};
  list = tile_list_at(scratch);
  const Matrix& out = problem.epilogue.out;
  const Listing job{grouping,
                    list,
                    out,
                    static_cast<int>(problem.m),
                    static_cast<int>(problem.n),
                    height,
                    row_vectors(out, problem.n),
                    zeroes_rows};

  // A small block fits beside those of the kernels before and after it.
  const bool by_row = grouping.layout == GroupLayout::kRowIndices;
  const bool zeroes = by_row ? zeroes_rows : grouping.zero_gaps;
  const Matrix& index = grouping.index;
  const bool vectors = by_row && index.dtype == NG_INT32 && index.col_stride == 1 &&
                       problem.m % kVectorRows == 0 && is_aligned(index.data, 16);
  const int64_t wanted =
      by_row ? ceil_div(problem.m, kLoadsInFlight * (vectors ? kVectorRows : 1)) : grouping.groups;
  const auto threads = static_cast<int>(
      std::clamp<int64_t>(round_up(wanted, 32), zeroes ? kMinZeroingThreads : 32, kMaxThreads));
  const int64_t blocks = zeroes ? 1 + ceil_div(problem.m, threads / 32) : 1;
  const cuda::Grid grid{std::min<int64_t>(blocks, launch.target.sms()), threads};
  const Launch step = launch.before_another();
  if (!by_row) return cuda::launch_kernel<list_groups_kernel>(grid, step, job);
  if (vectors) {
    return cuda::launch_kernel<list_rows_kernel<int32_t, kVectorRows>>(grid, step, job);
  }
  return index.dtype == NG_INT64
             ? cuda::launch_kernel<list_rows_kernel<int64_t, 1>>(grid, step, job)
             : cuda::launch_kernel<list_rows_kernel<int32_t, 1>>(grid, step, job);
}

}  // namespace ng::portable
