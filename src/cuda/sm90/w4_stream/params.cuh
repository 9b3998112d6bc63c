// The one argument of the NVFP4 stream loop, and a block's share of its work.
#pragma once

#include "core/divisor.hpp"
#include "cuda/sm90/common/w4_operand.cuh"
#include "cuda/sm90/w4_stream/layout.hpp"

namespace ng::sm90::nvfp4 {

struct StreamParams {
  Operand w;
  Operand x;
  Epilogue epilogue;
  StreamTuning tuning;
  StreamLayout layout;
  Divisor split;
  Divisor token_tiles;
  Divisor col_tiles;
  int tiles;
  int clusters;
  int k_blocks;
  bool early_weights;  // They may be loaded before the earlier grid ends.
  bool evict_weights;
  bool vector_output;  // Of four 16-bit elements.
};

// A block's work on one tile.
struct Share {
  int rank;
  int group;
  int token;
  int col;
  int k_begin;
  int k_end;
};

// Strip s of a slab is its rows 8s to 8s + 7 and those 32 further on, whose scales are their
// neighbours.
inline constexpr int kStrips = kSlab / 16;

}  // namespace ng::sm90::nvfp4
