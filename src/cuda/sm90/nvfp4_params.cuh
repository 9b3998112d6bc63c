// The one argument of the NVFP4 loop.
#pragma once

#include "cuda/sm90/nvfp4_layout.hpp"
#include "cuda/sm90/params.cuh"

namespace ng::sm90::nvfp4 {

// The loop applies alpha itself, so that of `problem` is 1.
struct LoopParams : Params {
  Epilogue epilogue;   // The caller's.
  float deficit;       // What widening has made the sums too small by.
  bool scale_vectors;  // The weights' scales can be copied 16 bytes at a time, and not only 4.
};

// `design` indexes kDesigns.
Status launch_loop(size_t design, const LoopParams& params, const Launch& launch);

}  // namespace ng::sm90::nvfp4
