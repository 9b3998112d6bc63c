// The LoRA embedding look-up. Each element is in a sector of its own, so each gets a thread.
#include "cuda/launch.cuh"
#include "cuda/portable/lora_walker.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::portable::lora {
namespace {

__global__ __launch_bounds__(kThreads, kLookupBlocksPerSm) void lookup_kernel(
    const __grid_constant__ Schedule schedule, const __grid_constant__ LoraProblem problem) {
  __shared__ Walker walker;
  ptx::follow_earlier_grid();
  walker.for_each_item(problem.batch, schedule, blockIdx.x, [&](const Item& item) {
    const int column = item.strip * kLookupColumns + threadIdx.x % kLookupColumns;
    const Row row = walker.row_of(problem.batch, schedule, item, threadIdx.x / kLookupColumns);
    if (row.token < 0 || column >= item.rank) return;
    *problem.out.at<uint16_t>(0, row.token, column) = problem.look_up(item.slot, row.token, column);
  });
}

}  // namespace

Status lookup(const LoraProblem& problem, const Config& /*config*/, const Launch& launch) {
  const Schedule schedule = lookup_schedule(problem, launch.target);
  return cuda::launch_kernel<lookup_kernel>({schedule.teams, kThreads}, launch, schedule, problem);
}

}  // namespace ng::portable::lora
