// Kernels of another library, which run before and after ours under programmatic dependent launch.
#include <cuda_runtime.h>

namespace {

using Count = unsigned long long;

__device__ Count nanoseconds() {
  Count now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The first to run sets the deadline of all, so they end together even if some streams share a
// hardware queue.
__global__ void linger(Count* deadline, Count duration) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  const Count own = nanoseconds() + duration;
  const Count earlier = atomicCAS(deadline, 0, own);
  while (nanoseconds() < (earlier == 0 ? own : earlier)) __nanosleep(100000);
}

__global__ void time_wait(volatile long long* cycles) {
  const long long start = clock64();
  *cycles = start;  // Which keeps the reading before the wait.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  *cycles = clock64() - start;
}

}  // namespace

// Releases its successor at once, and runs on. `deadline` starts as 0.
extern "C" int launch_slow_predecessor(cudaStream_t stream, Count* deadline, Count duration) {
  linger<<<1, 1, 0, stream>>>(deadline, duration);
  return cudaGetLastError();
}

// Starts as early as its predecessor allows, and counts the cycles until that one is complete.
extern "C" int launch_eager_successor(cudaStream_t stream, long long* cycles) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(1), dim3(1), 0, stream, &attribute, 1};
  return cudaLaunchKernelEx(&config, time_wait, cycles);
}
