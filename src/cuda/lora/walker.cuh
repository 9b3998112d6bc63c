// Turns a batch's segments into items of work, in every block alike and without a planning kernel.
//
// A thread reads one segment. Each warp joins neighbours of one slot into runs, and counts their
// tiles with a scan.
//
// That takes a microsecond, so a block finds its first item before the earlier grid is complete.
// This is a guess, since that grid may still write the indices; but any values give addresses
// inside the tensors. The block reads them again while the item's operands are in flight, and
// starts anew if one has changed.
#pragma once

#include <utility>

#include "cuda/lora/kernels.hpp"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::portable::lora {

struct Item {
  int first_row;  // Counts positions times folded heads.
  int rows;
  int slot;
  int rank;
  int head;
  int strip;
};

// Where the rows of a tile start; null for a row that is not there.
struct Rows {
  const uint16_t* x[kMaxTileRows];
  uint16_t* out[kMaxTileRows];
};

// All threads of the block call its functions together. With `kSlices` it reads the slices too.
template <bool kSlices>
class Walker {
 public:
  struct Shared {
    Rows rows;
    int4 segments[kThreads];  // Begin, end, slot and rank.
    int2 runs[kThreads];      // A run's rows, at its first segment; the warp's tiles up to here.
    int first_tokens[kThreads];
    int row_tokens[kThreads];
    int slice_starts[kMaxLoraSlices + 1];
  };
  static_assert(sizeof(Shared) + 256 <= kWalkerBytes);

  // What a thread reads: a segment, a rank, and the token and the offset of its own number.
  struct Reading {
    int2 start;
    int2 end;
    int2 slot;
    int2 rank;
    int2 token;
    int2 offset;
    int rank_of;
  };

  __device__ __forceinline__ Walker(Shared& shared, const LoraProblem& problem,
                                    const Schedule& schedule, ptx::Successor successor)
      : shared_(shared), problem_(problem), schedule_(schedule), successor_(successor) {}

  // Calls `body(item)` for each of the team's items, with a barrier before each. The body calls
  // `follow()` before it loads, and `confirm()` before it stores outside the block.
  template <class Body>
  __device__ __forceinline__ void for_each_item(int team, const Body& body) {
    int tile = team / schedule_.items_per_tile;
    int within = team % schedule_.items_per_tile;
    for (int first = 0;;) {
      survey(first);
      __syncthreads();
      while (true) {
        const bool has_item = tile < count_tiles();
        if (has_item) {
          const Item item = find(tile, within);
          place_rows(item);
          __syncthreads();
          body(item);
        }
        // A guess that there is nothing to do may be wrong too.
        follow();
        if (!confirm({}, read_again()) || !has_item) break;
        within += schedule_.teams;
        tile += within / schedule_.items_per_tile;
        within = within % schedule_.items_per_tile;
        if (tile >= count_tiles()) break;
        __syncthreads();
      }
      if (state_ == State::kSure) {
        if (problem_.batch.segments - first <= kThreads) return;
        tile -= count_tiles();
        first += kThreads;
      }
      state_ = State::kSure;
      __syncthreads();
    }
  }

  __device__ __forceinline__ void follow() const {
    if (state_ == State::kGuessing) ptx::follow_earlier_grid(successor_);
  }

  __device__ __forceinline__ Reading read_again() const {
    return state_ == State::kGuessing ? read(0, guess_.rank_of) : Reading{};
  }

  // If it returns false, the block's copies have landed and the body must return.
  __device__ __forceinline__ bool confirm(const Item& item, const Reading& now) {
    const Reading seen = std::exchange(guess_, {});  // Which frees its registers.
    if (state_ != State::kGuessing) return state_ == State::kSure;
    const int thread = ptx::fresh_thread_index();
    int changed = difference(now.start, seen.start) | difference(now.end, seen.end) |
                  difference(now.slot, seen.slot) | difference(now.rank, seen.rank) |
                  difference(now.token, seen.token) | difference(now.offset, seen.offset);
    if (item.first_row + item.rows > kThreads && thread < item.rows) {
      const int position = (item.first_row + thread) / schedule_.folded_heads;
      changed |= problem_.batch.token(position) ^ shared_.row_tokens[thread];
    }
    state_ = __syncthreads_or(changed) ? State::kWrong : State::kSure;
    if (state_ == State::kSure) return true;
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    return false;
  }

 private:
  static constexpr unsigned kAllLanes = 0xFFFFFFFF;

  enum class State { kGuessing, kWrong, kSure };

  __device__ __forceinline__ static int2 words(const Probe& probe, unsigned index) {
    const uint64_t offset =
        uint64_t{min(index, static_cast<unsigned>(probe.last))} * probe.stride_bytes;
    const auto* const entry = reinterpret_cast<const int*>(probe.data + offset);
    return {entry[0], probe.wide ? entry[1] : 0};
  }

  __device__ __forceinline__ static Index index_of(const Probe& probe, int2 words) {
    return {words.x, words.y, probe.wide};
  }

  __device__ __forceinline__ static int difference(int2 a, int2 b) {
    return (a.x ^ b.x) | (a.y ^ b.y);
  }

  __device__ __forceinline__ Reading read(int first_segment, int rank_of) const {
    const unsigned thread = ptx::fresh_thread_index();
    return {words(schedule_.starts, first_segment + thread),
            words(schedule_.ends, first_segment + thread),
            words(schedule_.slots, first_segment + thread),
            words(schedule_.ranks, rank_of),
            words(schedule_.permutation, thread),
            kSlices ? words(schedule_.offsets, thread) : int2{},
            rank_of};
  }

  __device__ __forceinline__ void survey(int first_segment) {
    const LoraBatch& batch = problem_.batch;
    const int thread = ptx::fresh_thread_index();
    const int lane = thread & 31;
    // Lanes fetch the first ranks along with the segments, which saves a round trip to memory.
    guess_ = read(first_segment, lane);
    LoraSegment segment = batch.segment({index_of(schedule_.starts, guess_.start),
                                         index_of(schedule_.ends, guess_.end),
                                         index_of(schedule_.slots, guess_.slot)});
    if (thread >= batch.segments - first_segment) segment.end = 0;
    guess_.rank_of = segment.slot;
    guess_.rank = {__shfl_sync(kAllLanes, guess_.rank.x, segment.slot & 31),
                   __shfl_sync(kAllLanes, guess_.rank.y, segment.slot & 31)};
    if (segment.slot >= 32) guess_.rank = words(schedule_.ranks, segment.slot);
    const int rank = index_of(schedule_.ranks, guess_.rank).within(batch.max_rank);

    shared_.segments[thread] = {segment.begin, segment.end, segment.slot, rank};
    shared_.first_tokens[thread] =
        batch.token(thread, index_of(schedule_.permutation, guess_.token));
    if (kSlices && thread <= problem_.slices) {
      shared_.slice_starts[thread] =
          problem_.offsets.present
              ? index_of(schedule_.offsets, guess_.offset).within(problem_.columns)
              : thread * schedule_.slice_columns;
    }

    const LoraSegment earlier{__shfl_up_sync(kAllLanes, segment.begin, 1),
                              __shfl_up_sync(kAllLanes, segment.end, 1),
                              __shfl_up_sync(kAllLanes, segment.slot, 1)};
    const bool joins = lane > 0 && segment.continues(earlier);
    const unsigned later_joins = __ballot_sync(kAllLanes, joins) >> lane >> 1;
    const int end = __shfl_sync(kAllLanes, segment.end, lane + __ffs(~later_joins) - 1);
    const int rows = joins || segment.empty() || rank == 0
                         ? 0
                         : (end - segment.begin) * schedule_.folded_heads.value();
    int through = tiles_of(rows);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += before;
    }
    shared_.runs[thread] = {rows, through};
  }

  __device__ __forceinline__ int tiles_of(int rows) const {
    return (rows + (1 << schedule_.rows_shift) - 1) >> schedule_.rows_shift;
  }

  __device__ __forceinline__ int count_tiles() const {
    int tiles = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) tiles += shared_.runs[warp * 32 + 31].y;
    return tiles;
  }

  __device__ __forceinline__ Item find(int tile, int within) const {
    int index = 0;
    int in_warp = tile;
    int before = 0;
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      before += shared_.runs[warp * 32 - 1].y;
      if (tile < before) continue;
      index = 32 * warp;
      in_warp = tile - before;
    }
    index += __popc(__ballot_sync(kAllLanes, shared_.runs[index + threadIdx.x % 32].y <= in_warp));
    const auto [rows, through] = shared_.runs[index];
    const auto [begin, end, slot, rank] = shared_.segments[index];
    const int skipped = (in_warp - through + tiles_of(rows)) << schedule_.rows_shift;
    return {begin * schedule_.folded_heads.value() + skipped,
            min(rows - skipped, 1 << schedule_.rows_shift),
            slot,
            rank,
            within / schedule_.strips,
            within % schedule_.strips};
  }

  __device__ __forceinline__ void place_rows(const Item& item) const {
    const int thread = ptx::fresh_thread_index();
    int token = -1;
    const uint16_t* x = nullptr;
    uint16_t* out = nullptr;
    if (thread < item.rows) {
      const int position = (item.first_row + thread) / schedule_.folded_heads;
      const unsigned head = item.head + (item.first_row + thread) % schedule_.folded_heads;
      token = position < kThreads ? shared_.first_tokens[position] : problem_.batch.token(position);
      if (token >= 0) {
        x = problem_.x.at<uint16_t>(head, static_cast<unsigned>(token), 0);
        out = problem_.out.at<uint16_t>(head, static_cast<unsigned>(token), 0);
      }
    }
    shared_.row_tokens[thread] = token;
    shared_.rows.x[thread] = x;
    shared_.rows.out[thread] = out;
  }

  Shared& shared_;
  const LoraProblem& problem_;
  const Schedule& schedule_;
  const ptx::Successor successor_;
  State state_ = State::kGuessing;
  Reading guess_{};
};

}  // namespace ng::portable::lora
