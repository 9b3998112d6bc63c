// Thread block clusters and distributed shared memory (SM90).
#pragma once

#include <cstdint>

namespace ng::ptx {

// The address, in block `rank` of the cluster, of what this block has at `address`.
__device__ __forceinline__ uint32_t mapa(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// The cluster's barrier, for all its threads. It publishes initialised mbarriers and no other
// writes.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void cluster_sync_relaxed() {
  cluster_arrive_relaxed();
  cluster_wait();
}

// Copies from this block to another, and counts the bytes on a barrier of that one.
__device__ __forceinline__ void cp_async_bulk_to_peer(uint32_t destination, uint32_t source,
                                                      uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(destination),
      "r"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// Stores into a block of the cluster and counts 16 bytes on a barrier of that same block.
__device__ __forceinline__ void st_async(uint32_t destination, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(destination),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

// The same for 8 bytes, with a predicate in place of a branch, and for 4.
__device__ __forceinline__ void st_async_if(bool wanted, uint32_t destination, float2 value,
                                            uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %4, 0;\n"
      "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, "
      "[%3];\n}" ::"r"(destination),
      "f"(value.x), "f"(value.y), "r"(barrier), "r"(uint32_t{wanted})
      : "memory");
}

__device__ __forceinline__ void st_async(uint32_t destination, uint32_t value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          destination),
      "r"(value), "r"(barrier)
      : "memory");
}

}  // namespace ng::ptx
