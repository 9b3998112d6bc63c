// Fills rows of an output with zeros, one warp to a row.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"

namespace ng::portable {

// The whole warp visits `row_of(i)`, unless it is negative, for each `stride`-th i from `first` and
// below `count`.
template <class Index, class RowOf, class Visit>
__device__ __forceinline__ void for_each_row(Index first, Index stride, Index count, RowOf row_of,
                                             Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (; first < count; first += 32 * stride) {
    const int own = first + lane * stride < count ? row_of(first + lane * stride) : -1;
    for (unsigned lanes = __ballot_sync(~0U, own >= 0); lanes != 0; lanes &= lanes - 1) {
      visit(__shfl_sync(~0U, own, __ffs(lanes) - 1));
    }
  }
}

// For a row of so many aligned vectors of 16 bytes.
__device__ __forceinline__ void zero_vectors(const Matrix& out, int row, int vectors) {
  char* start = static_cast<char*>(out.data) + out.offset(0, row, 0) * element_bytes(out.dtype);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < vectors; i += 32) reinterpret_cast<uint4*>(start)[i] = {};
}

}  // namespace ng::portable
