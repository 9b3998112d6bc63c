// The tensor memory accelerator (SM90), on maps of three dimensions.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace ng::ptx {

// Innermost first.
struct BoxCorner {
  int col;
  int row;
  int group;
};

// The policy of a load that gives no hint. createpolicy's evict_normal is another: on an H200 it
// keeps the requests of neighbouring SMs for one line from being merged on their way to L2.
inline constexpr uint64_t kDefaultPolicy = 0x1000000000000000;

__device__ __forceinline__ uint64_t createpolicy(bool evict_first) {
  uint64_t first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  return evict_first ? first : uint64_t{kDefaultPolicy};
}

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_load(uint32_t destination, const CUtensorMap& map, BoxCorner at,
                                         uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.group), "r"(barrier), "l"(policy)
      : "memory");
}

// Writes the box and signals the barrier, at the same offsets, in every block of `ranks`.
__device__ __forceinline__ void tma_load_multicast(uint32_t destination, const CUtensorMap& map,
                                                   BoxCorner at, uint32_t barrier, uint64_t policy,
                                                   uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          destination),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.group), "r"(barrier), "h"(ranks), "l"(policy)
      : "memory");
}

// Contiguous bytes, which need no map. Both addresses and `bytes` are multiples of 16.
__device__ __forceinline__ void bulk_load(uint32_t destination, const void* source, uint32_t bytes,
                                          uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, BoxCorner at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.col), "r"(at.row), "r"(at.group), "r"(source)
      : "memory");
}

__device__ __forceinline__ void tma_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's committed stores have read their shared memory.
__device__ __forceinline__ void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void tma_store_wait_read() {
  tma_commit();
  tma_wait_read();
}

// Orders this thread's ordinary shared-memory writes before later reads by TMA or wgmma.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace ng::ptx
