// A barrier for a part of a block, whose size is known only at run time. Barrier 0 is the block's
// own.
#pragma once

namespace ng::ptx {

__device__ __forceinline__ void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace ng::ptx
