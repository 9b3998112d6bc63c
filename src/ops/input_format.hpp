// What a layer's input becomes before it meets the weights.
#pragma once

#include "core/format.hpp"
#include "core/tensor_checks.hpp"
#include "narrowgemm/linear.h"

namespace ng::ops {

// A caller's wishes. Only the presence of `scale` counts.
struct InputChoice {
  int32_t activations;
  Argument scale;
  bool pow2_scales;
};

// Resolves the default, and refuses what the weights do not meet.
Status read_activations(const InputChoice& choice, const Format& w, ng_activations& activations);

// The format in which the GEMM reads x. `plain` serves for 16-bit activations.
Format input_format(ng_activations activations, const Format& w, const Format& plain);

}  // namespace ng::ops
