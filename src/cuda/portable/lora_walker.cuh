// Turns a batch's segments into items of work, in every block alike and without a planning kernel.
//
// A thread reads one segment. Each warp joins neighbours of one slot into runs, and counts their
// tiles with a scan. The first ranks and the start of the permutation are loaded along with the
// segments, so in decode one round trip to memory precedes the loads of the operands.
#pragma once

#include "cuda/portable/lora_kernels.hpp"

namespace ng::portable::lora {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

struct Item {
  int first_row;  // Counts positions times folded heads.
  int rows;
  int slot;
  int rank;
  int head;
  int strip;
};

struct Row {
  int token;  // -1 if there is none.
  int head;
};

struct Nothing {
  __device__ void operator()() const {}
};

// Lives in shared memory. All threads of the block call its functions together.
class Walker {
 public:
  // Calls `body(item)` for each of the team's items. `publish()` runs once the walker's own loads
  // are in flight, to store what the caller has loaded; `body` sees what it puts in shared memory.
  template <class Body, class Publish = Nothing>
  __device__ __forceinline__ void for_each_item(const LoraBatch& batch, const Schedule& schedule,
                                                int team, const Body& body,
                                                const Publish& publish = {}) {
    const int thread = threadIdx.x;
    const int lane = threadIdx.x % 32;
    LoraBatch::Entries entries = batch.load(thread);
    const Index early_rank = batch.ranks.load(lane, lane < batch.pool_slots);
    const Index early_token = batch.permutation.load(thread, thread < batch.tokens);
    int tile = team / schedule.items_per_tile;
    int within = team % schedule.items_per_tile;

    for (int first = 0;; first += kThreads) {
      tokens_[thread] = batch.token(thread, early_token);
      publish();
      survey(batch, schedule, batch.segment(entries), early_rank.within(batch.max_rank));
      __syncthreads();

      int tiles_through[kWarps];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        tiles_through[warp] = (warp > 0 ? tiles_through[warp - 1] : 0) + through_[warp * 32 + 31];
      }
      while (tile < tiles_through[kWarps - 1]) {
        body(find(schedule, tiles_through, tile, within));
        within += schedule.teams;
        tile += within / schedule.items_per_tile;
        within = within % schedule.items_per_tile;
      }
      if (batch.segments - first <= kThreads) return;
      tile -= tiles_through[kWarps - 1];
      entries = batch.load(first + kThreads + thread);
      __syncthreads();
    }
  }

  __device__ __forceinline__ Row row_of(const LoraBatch& batch, const Schedule& schedule,
                                        const Item& item, int row) const {
    if (row >= item.rows) return {-1, 0};
    const int position = (item.first_row + row) / schedule.folded_heads;
    return {position < kThreads ? tokens_[position] : batch.token(position),
            item.head + (item.first_row + row) % schedule.folded_heads};
  }

 private:
  struct alignas(16) Run {
    int first_row;
    int rows;
    int slot;
    int rank;
  };

  // `early_rank` is that of the slot with this lane's number.
  __device__ __forceinline__ void survey(const LoraBatch& batch, const Schedule& schedule,
                                         const LoraSegment& segment, int early_rank) {
    const int lane = threadIdx.x % 32;
    int rank = __shfl_sync(kAllLanes, early_rank, segment.slot & 31);
    if (segment.slot >= 32) rank = batch.rank(segment.slot);

    const LoraSegment earlier{__shfl_up_sync(kAllLanes, segment.begin, 1),
                              __shfl_up_sync(kAllLanes, segment.end, 1),
                              __shfl_up_sync(kAllLanes, segment.slot, 1)};
    const bool joins = lane > 0 && segment.continues(earlier);
    const unsigned later_joins = __ballot_sync(kAllLanes, joins) >> lane >> 1;
    const int end = __shfl_sync(kAllLanes, segment.end, lane + __ffs(~later_joins) - 1);
    const int fold = schedule.folded_heads.value();
    const int rows = joins || segment.empty() || rank == 0 ? 0 : (end - segment.begin) * fold;
    runs_[threadIdx.x] = {segment.begin * fold, rows, segment.slot, rank};

    int through = tiles_of(schedule, rows);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += before;
    }
    through_[threadIdx.x] = through;
  }

  __device__ __forceinline__ static int tiles_of(const Schedule& schedule, int rows) {
    return (rows + schedule.tile_rows.value() - 1) / schedule.tile_rows;
  }

  __device__ __forceinline__ Item find(const Schedule& schedule, const int (&tiles_through)[kWarps],
                                       int tile, int within) const {
    int index = 0;
    int in_warp = tile;
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      if (tile < tiles_through[warp - 1]) continue;
      index = 32 * warp;
      in_warp = tile - tiles_through[warp - 1];
    }
    index += __popc(__ballot_sync(kAllLanes, through_[index + threadIdx.x % 32] <= in_warp));
    const Run run = runs_[index];
    const int in_run = in_warp - through_[index] + tiles_of(schedule, run.rows);
    const int skipped = in_run * schedule.tile_rows.value();
    return {run.first_row + skipped,
            min(run.rows - skipped, schedule.tile_rows.value()),
            run.slot,
            run.rank,
            within / schedule.strips,
            within % schedule.strips};
  }

  Run runs_[kThreads];     // Without rows, except for a run's first segment.
  int through_[kThreads];  // The tiles of the warp's runs up to and including this one.
  int tokens_[kThreads];   // Of the first positions.
};

// Where the rows of a tile start in `x` and `out`, in elements; -1 for a row that is not there.
struct RowOffsets {
  int64_t x[kMaxTileRows];
  int64_t out[kMaxTileRows];

  // Sets the entries of this thread's number. A barrier makes them visible.
  __device__ __forceinline__ void set(const LoraProblem& problem, const Row& row) {
    x[threadIdx.x] = row.token < 0 ? -1 : problem.x.offset(row.head, row.token, 0);
    out[threadIdx.x] = row.token < 0 ? -1 : problem.out.offset(row.head, row.token, 0);
  }
};

static_assert(sizeof(Walker) + sizeof(RowOffsets) + 512 <= kWalkerBytes);

}  // namespace ng::portable::lora
