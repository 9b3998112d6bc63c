// An activation as the last step of a GEMM, and the quantising of its result.
#pragma once

#include <cstdint>

#include "core/activation.hpp"
#include "core/matrix.hpp"

namespace ng {

// Whose scale a result has.
enum class Scaling : uint8_t { kNone, kGroup, kRow, kGiven };

// It gives the bits of the GEMM alone, with an output of `dtype`, followed by a PrologueProblem
// with these members. So the weight rows are that problem's columns, in halves or interleaved.
struct Gating {
  Activation activation;
  ng_dtype dtype = NG_ABSENT;  // The finished sums are rounded to it, and so is the result.
  // The output is of `dtype` under kNone, and otherwise E4M3. A group is kScaleBlock columns, and
  // no GEMM takes kRow.
  Scaling scaling = Scaling::kNone;
  bool pow2_scales = false;
  Matrix scale;  // FP32, by row and group of columns. Under kGiven only its group stride counts.

  NG_HOST_DEVICE constexpr bool present() const { return activation.function != NG_FUNCTION_NONE; }
  NG_HOST_DEVICE constexpr bool has_gate() const { return present() && activation.has_gate(); }
};

}  // namespace ng
