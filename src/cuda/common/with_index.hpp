// Picks one of a kernel's compiled variants. Kernels take a variant's index as their template
// argument, because nvcc cannot write a launch stub for a struct.
#pragma once

#include <cstddef>
#include <type_traits>

namespace ng::cuda {

// Calls `body` with a std::integral_constant of `index`, which lies in [kFirst, kEnd).
template <size_t kEnd, size_t kFirst = 0, class Body>
auto with_index(size_t index, const Body& body) {
  if constexpr (kFirst + 1 < kEnd) {
    if (index != kFirst) return with_index<kEnd, kFirst + 1>(index, body);
  }
  return body(std::integral_constant<size_t, kFirst>{});
}

}  // namespace ng::cuda
