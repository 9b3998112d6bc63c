// The one argument of the 4-bit stream loop.
#pragma once

#include "cuda/sm90/common/w4_operand.cuh"
#include "cuda/sm90/w4_stream/layout.hpp"

namespace ng::sm90::w4 {

struct StreamParams {
  MappedOperand w;
  MappedOperand x;
  StreamTuning tuning;
  StreamLayout layout;
  bool early_weights;  // They may be loaded before the earlier grid ends.
  bool evict_weights;
  bool vector_output;  // Of four 16-bit elements, with no addend.
  bool drains_ring;    // A block has several tiles, whose sums take the ring's place.
  Schedule schedule;
  Epilogue epilogue;
};

}  // namespace ng::sm90::w4
