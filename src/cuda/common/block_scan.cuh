// Prefix sums and maxima over a block's threads, carried on from one call to the next.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

namespace ng::portable {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

struct Sum {
  __device__ int operator()(int a, int b) const { return a + b; }
};

struct Maximum {
  __device__ int operator()(int a, int b) const { return max(a, b); }
};

// For values that are not negative, in a block of whole warps that all take part.
template <class Combine>
class BlockScan {
 public:
  // Combines the values of the threads before this one, and all values of earlier calls.
  __device__ __forceinline__ int before(int value) {
    __shared__ int warp_totals[32];
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    int through = value;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_up_sync(kWholeWarp, through, step);
      if (lane >= step) through = Combine{}(through, other);
    }
    const int previous = __shfl_up_sync(kWholeWarp, through, 1);

    __syncthreads();  // The previous call's totals have been read.
    if (lane == 31) warp_totals[warp] = through;
    __syncthreads();
    const int warp_total = lane < blockDim.x / 32 ? warp_totals[lane] : 0;
    const int earlier = Combine{}(total_, reduce(lane < warp ? warp_total : 0));
    total_ = Combine{}(total_, reduce(warp_total));
    return Combine{}(earlier, lane == 0 ? 0 : previous);
  }

  __device__ int total() const { return total_; }

 private:
  __device__ static int reduce(int value) {
    return std::is_same_v<Combine, Sum> ? __reduce_add_sync(kWholeWarp, value)
                                        : __reduce_max_sync(kWholeWarp, value);
  }

  int total_ = 0;
};

}  // namespace ng::portable
