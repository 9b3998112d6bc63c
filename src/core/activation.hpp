// The table of activations, for the host and the device.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/arithmetic.hpp"
#include "narrowgemm/prologue.h"

namespace ng {

// An ng_activation that has been checked.
struct Activation {
  ng_function function = NG_FUNCTION_NONE;
  bool interleaved = false;
  float limit = INFINITY;
  float alpha = 1.702F;
  float beta = 4;
  float linear_beta = 25;
  float inverse_beta = 1 / beta;
  float inverse_linear_beta = 1 / linear_beta;

  NG_HOST_DEVICE constexpr bool has_gate() const { return function != NG_FUNCTION_RELU2; }

  // Result i of `cols` has its gate at element i * step() of a row, and its u this much further on.
  NG_HOST_DEVICE constexpr int step() const { return interleaved ? 2 : 1; }
  NG_HOST_DEVICE constexpr int up_offset(int cols) const {
    return interleaved ? 1 : has_gate() ? cols : 0;
  }
};

// The functions below take this as `Math`, or on the device `cuda::FastMath`.
struct HostMath {
  static float times_sigmoid(float value, float of) { return value / (1 + std::exp(-of)); }
};

template <class Math>
NG_HOST_DEVICE float swiglu(float gate, float up) {
  return Math::times_sigmoid(gate, gate) * up;
}

// A NaN passes every comparison. No product is left beside a sum for a compiler to contract, so all
// kernels of one device give the same bits.
template <class Math, ng_function kFunction>
NG_HOST_DEVICE float activate(const Activation& activation, float gate, float up) {
  if constexpr (kFunction == NG_FUNCTION_RELU2) return up < 0 ? 0 : up * up;
  const float g = gate > activation.limit ? activation.limit : gate;
  const float u = fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up;
  if constexpr (kFunction == NG_FUNCTION_GPT_OSS) {
    return Math::times_sigmoid(g, activation.alpha * g) * (u + 1);
  } else if constexpr (kFunction == NG_FUNCTION_SITU) {
    const float inverse = activation.inverse_linear_beta;
    return Math::times_sigmoid(activation.beta * tanhf(g * activation.inverse_beta), g) *
           (inverse == 0 ? u : activation.linear_beta * tanhf(u * inverse));
  } else if constexpr (kFunction == NG_FUNCTION_GEGLU) {
    // Here and below, the textbook's 1 + erf and 1 + tanh would cancel for a negative gate.
    return 0.5F * g * erfcf(g * -0.70710678F) * u;
  } else if constexpr (kFunction == NG_FUNCTION_GEGLU_TANH) {
    constexpr float kSlope = 1.59576912F;  // 2 * sqrt(2 / pi)
    return Math::times_sigmoid(g, g * fmaf(g * g, kSlope * 0.044715F, kSlope)) * u;
  } else {
    return swiglu<Math>(g, u);
  }
}

// Calls `body` with the function as a std::integral_constant, so that a loop can lie inside.
template <class Body>
NG_HOST_DEVICE auto with_function(ng_function function, const Body& body) {
  switch (function) {
    case NG_FUNCTION_GPT_OSS:
      return body(std::integral_constant<ng_function, NG_FUNCTION_GPT_OSS>{});
    case NG_FUNCTION_SITU:
      return body(std::integral_constant<ng_function, NG_FUNCTION_SITU>{});
    case NG_FUNCTION_GEGLU:
      return body(std::integral_constant<ng_function, NG_FUNCTION_GEGLU>{});
    case NG_FUNCTION_GEGLU_TANH:
      return body(std::integral_constant<ng_function, NG_FUNCTION_GEGLU_TANH>{});
    case NG_FUNCTION_RELU2:
      return body(std::integral_constant<ng_function, NG_FUNCTION_RELU2>{});
    default:
      return body(std::integral_constant<ng_function, NG_FUNCTION_SWIGLU>{});
  }
}

}  // namespace ng
