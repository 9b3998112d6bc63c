// mbarrier instructions. Barriers are named by their 32-bit shared-memory address. Clusters, byte
// counts and `mbarrier_wait` need SM90, and the rest SM80.
#pragma once

#include <cstdint>

namespace ng::ptx {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` is an address from `mapa`.
__device__ __forceinline__ void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

#define NG_TRY_WAIT "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"

// Waits for the end of the phase with this parity, and traps after about 15 seconds: a fault then
// ends as a CUDA error and not as a hung GPU. The clock is read only every 1024 tries, to keep the
// wake-up quick, and only the changes seen in it count, so a process may be stopped for any time.
// The loop is one asm block because a C++ trap makes ptxas ignore setmaxnreg's budget.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      ".reg .u32 tries, now, last;\n" NG_TRY_WAIT
      "@p bra DONE;\n"
      "mov.u32 tries, 0;\n"
      "mov.u32 last, 0xFFFFFFFF;\n"
      "RETRY:\n" NG_TRY_WAIT
      "@p bra DONE;\n"
      "add.u32 tries, tries, 1;\n"
      "and.b32 now, tries, 1023;\n"
      "setp.ne.u32 p, now, 0;\n"
      "@p bra RETRY;\n"
      "mov.u32 now, %%globaltimer_hi;\n"  // Ticks every 4.3 seconds.
      "setp.eq.u32 p, now, last;\n"
      "@p sub.u32 tries, tries, 1024;\n"
      "mov.u32 last, now;\n"
      "setp.lt.u32 p, tries, 5 * 1024;\n"
      "@p bra RETRY;\n"
      "trap;\n"
      "DONE:\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The same with no clock: for a loop where a taken branch counts, and for a thread that has not yet
// waited for the earlier grid. Its bound is the `mbarrier_wait` of another thread of the block,
// which must depend on this one's progress.
__device__ __forceinline__ void mbarrier_wait_watched(uint32_t barrier, uint32_t parity) {
  asm volatile("{\n.reg .pred p;\nRETRY:\n" NG_TRY_WAIT "@!p bra RETRY;\n}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

#undef NG_TRY_WAIT

// Whether that phase is over, without waiting.
__device__ __forceinline__ bool mbarrier_test_wait(uint32_t barrier, uint32_t parity) {
  uint32_t over;
  asm volatile(
      "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(over)
      : "r"(barrier), "r"(parity)
      : "memory");
  return over != 0;
}

// The wait for SM80, which cannot sleep on a barrier. It traps after 2^30 tries, some 15 seconds.
__device__ __forceinline__ void mbarrier_poll(uint32_t barrier, uint32_t parity) {
  if (mbarrier_test_wait(barrier, parity)) return;
#pragma unroll 1
  for (uint32_t tries = 0; !mbarrier_test_wait(barrier, parity); ++tries) {
    if (tries == 1U << 30) __trap();
  }
}

// Gives one of the barrier's expected arrivals once this thread's earlier copies have landed.
__device__ __forceinline__ void cp_async_mbarrier_arrive_noinc(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace ng::ptx
