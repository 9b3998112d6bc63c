// Bringing a box into L2 alone (SM90).
#pragma once

#include "cuda/ptx/tma.cuh"

namespace ng::ptx {

__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, BoxCorner at,
                                             uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
          &map),
      "r"(at.col), "r"(at.row), "r"(at.group), "l"(policy)
      : "memory");
}

}  // namespace ng::ptx
