// The two warps that fill the layer loop's ring.
//
// A stage's `full` barrier takes an arrival from the weights' loader, with the bytes, and one from
// each lane of the scales' loader. Its `empty` barrier takes one from each consumer thread of every
// group.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/layer/params.cuh"

namespace ng::sm90::layer {

// It takes about a microsecond to set the barriers up and fetch the tensor map, for which memory
// need not idle. All threads call it.
__device__ __forceinline__ void prefetch_weights(const Params& params,
                                                 const Work<Role::kLinear>& work) {
  const Tiling& tiling = params.tiling;
  constexpr unsigned kLines = 8;  // Of each row.
  const int row = tiling.weight_row(work.cluster * tiling.box_rows, threadIdx.x / kLines);
  const int block = threadIdx.x % kLines;
  if (threadIdx.x / kLines >= tiling.rows || row >= params.n || block >= work.blocks.count) return;
  ptx::prefetch_l2(params.w.at<uint8_t>(row, (work.blocks.begin + block) * kStageRowBytes));
}

// Memory would also idle from this grid's last load to the next one's first. The pieces are spread
// evenly, so that every CTA of that grid gains alike. One warp of each CTA calls it.
template <Role kRole>
__device__ __forceinline__ void preview_weights(const Preview& preview, const Work<kRole>& work) {
  const int pieces = work.runs * preview.pieces.value();
  const int asked = min((pieces - preview.covered) / 3, 32 * static_cast<int>(gridDim.x));
  const int turn = lane_index() * gridDim.x + blockIdx.x;
  if (turn >= asked) return;
  const int piece = min(static_cast<int>(turn * __fdividef(pieces, asked)), pieces - 1);
  const int run = piece / preview.pieces;
  const int expert =
      kRole == Role::kLinear ? 0 : expert_in(sorting().sorted[sorting().starts[run]]);
  const int64_t offset = int64_t{kPieceBytes} * (piece - run * preview.pieces.value());
  ptx::prefetch_bulk_l2(preview.data + expert * preview.expert_stride + offset, kPieceBytes);
}

// Once the memory system is full of weights, a load takes 2 us even from L2, so most of them are
// held back until x has arrived. The successor is released just in time for its launch.
template <int kTokens, Role kRole>
__device__ __forceinline__ void load_weights(const Params& params, const Work<kRole>& work,
                                             ptx::Successor successor) {
  const Tiling& tiling = params.tiling;
  const Layout& layout = params.layout;
  const int block_bytes = tiling.rows * kStageRowBytes;
  const uint64_t policy = ptx::createpolicy(true);
  RingPosition stage{.base = kept_base()};
  int loaded = 0;  // Stages, counted as far as it matters.
  if (!params.early_weights) ptx::griddepcontrol_wait();

  work.for_each_tile(tiling, [&](const Tile& tile) {
    work.template for_each_job<kTokens>(tile, [&](const Job& job) {
      const int layer = params.layered ? job.expert<kRole>() : 0;
#pragma unroll 1
      for (int block = work.blocks.begin; block < work.blocks.end();
           block += kStageBlocks, stage.advance(layout.stages)) {
        if (loaded == params.first_stages || loaded == layout.free_stages) {
          ptx::griddepcontrol_wait();
          ptx::mbarrier_wait_watched(
              stage.base + (loaded == layout.free_stages ? kConvertedBarrier : kArrivedBarrier), 0);
        }
        loaded = min(loaded + 1, kMostStages + 1);
        const BarrierPair barriers = stage.barriers();
        const int count = min(kStageBlocks, work.blocks.end() - block);
        const uint32_t target = stage.base + layout.ring + stage.index * layout.stage_bytes;
        ptx::mbarrier_wait_watched(barriers.empty(), barriers.parity ^ 1);
        if (ptx::elect_sync()) {
#pragma unroll 1
          for (int row = 0; row < tiling.rows; row += tiling.box_rows) {
            const int first = tile.row + (row == 0 ? 0 : tiling.up_offset);
#pragma unroll
            for (int i = 0; i < kStageBlocks; ++i) {
              if (i == count) break;
              ptx::tma_load(target + i * block_bytes + row * kStageRowBytes, params.w_map,
                            {(block + i) * kStageRowBytes, first, layer}, barriers.full(), policy);
            }
          }
          ptx::mbarrier_arrive_expect_tx(barriers.full(), count * block_bytes);
        }
        __syncwarp();
        if (tile.is_last && job.x.end() == work.x.count && loaded > params.first_stages &&
            work.blocks.end() - block <= params.lead) {
          ptx::follow_earlier_grid(successor);
        }
      }
    });
  });
  ptx::follow_earlier_grid(successor);
  if (params.preview.data == nullptr) return;
    // All but the last two stages arrive first, so that the preview delays none.
#pragma unroll 1
  for (int i = 2; i < layout.stages; ++i, stage.advance(layout.stages)) {
    ptx::mbarrier_wait_watched(stage.barriers().full(), stage.barriers().parity ^ 1);
  }
  preview_weights(params.preview, work);
}

// The scales may have any strides, so they come by cp.async. A lane takes one of a stage's blocks
// for eight rows, or at a job's end two rows' scales.
template <int kTokens, Role kRole>
__device__ __forceinline__ void load_scales(const Params& params, const Work<kRole>& work) {
  const Tiling& tiling = params.tiling;
  const Matrix& scales = params.w_scales;
  RingPosition stage{.base = kept_base()};
  const int part = lane_index() % 4;
  bool has_waited = false;

  work.for_each_tile(tiling, [&](const Tile& tile) {
    const auto weight_row = [&](int row) {
      return min(tiling.weight_row(tile.row, min(row, tiling.rows - 1)), params.n - 1);
    };
    work.template for_each_job<kTokens>(tile, [&](const Job& job) {
      const int expert = job.expert<kRole>();
      const float* first = scales.at<float>(expert, weight_row(lane_index()), 0);
      const float* second = scales.at<float>(expert, weight_row(lane_index() + 32), 0);
      if (params.by_block) {
        const unsigned row = weight_row(lane_index() / 4 * 8) + params.row_offset;
        first = scales.at<float>(expert, row / kScaleBlock, work.blocks.begin);
        second = first + (work.blocks.count - 1) * (part + 1) / 4 * scales.col_stride;
      }
      // Only the codes are promised to be constant. Those of a later kernel of a call all are.
      if (kRole != Role::kDown && !has_waited) {
        ptx::prefetch_l2(first);
        ptx::prefetch_l2(second);
        ptx::griddepcontrol_wait();
        has_waited = true;
      }
#pragma unroll 1
      for (int block = 0; block < work.blocks.count;
           block += kStageBlocks, stage.advance(params.layout.stages)) {
        const BarrierPair barriers = stage.barriers();
        const int left = work.blocks.count - block;
        const uint32_t target =
            stage.base + stage_scales(kRole) + stage.index * kStageScaleBytes + 4 * lane_index();
        ptx::mbarrier_wait_watched(barriers.empty(), barriers.parity ^ 1);
        if (params.by_block) {
          if (part < min(left, kStageBlocks)) {
            ptx::cp_async_4(target, first + (block + part) * scales.col_stride);
          }
        } else if (left <= kStageBlocks) {
          ptx::cp_async_4(target, first);
          ptx::cp_async_4(target + 4 * 32, second);
        }
        ptx::cp_async_mbarrier_arrive_noinc(barriers.full());
      }
    });
  });
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

}  // namespace ng::sm90::layer
