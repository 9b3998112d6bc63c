// Reading the shared memory of another block of the cluster (SM90).
#pragma once

#include <cstdint>

namespace ng::ptx {

// Before the arrival that lets another block read this one's shared memory, and after the wait for
// that. A fence that also covers global memory waits for L2, and is all that CUDA 12.5 has.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define NG_RELEASE_SHARED "fence.release.sync_restrict::shared::cta.cluster;"
#define NG_ACQUIRE_SHARED "fence.acquire.sync_restrict::shared::cluster.cluster;"
#else
#define NG_RELEASE_SHARED "fence.acq_rel.cluster;"
#define NG_ACQUIRE_SHARED NG_RELEASE_SHARED
#endif

__device__ __forceinline__ void fence_release_shared() {
  asm volatile(NG_RELEASE_SHARED ::: "memory");
}

__device__ __forceinline__ void fence_acquire_shared() {
  asm volatile(NG_ACQUIRE_SHARED ::: "memory");
}

#undef NG_RELEASE_SHARED
#undef NG_ACQUIRE_SHARED

// `address` is one from `mapa`.
__device__ __forceinline__ void ld_cluster(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

}  // namespace ng::ptx
