// A dependent launch after another library's kernel costs about 0.5 us on an H200, and an early
// release may break that library's next kernel. So by default both are kept to pairs of ours.
#include <optional>
#include <utility>

#include "cuda/capture.cuh"
#include "cuda/launch.cuh"

namespace ng::cuda {
namespace {

// The stream of this thread's latest kernel, if that was promised a successor of ours.
thread_local std::optional<void*> awaited_in;

Status enqueue(const void* kernel, const Grid& grid, void* stream, std::span<void*> arguments,
               bool dependent) {
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  dim3(static_cast<unsigned>(grid.threads)),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(stream),
                                  attributes,
                                  count};
  return check(cudaLaunchKernelExC(&config, kernel, arguments.data()), "to launch a kernel");
}

}  // namespace

Status launch_function(const void* kernel, const Grid& grid, const Launch& launch,
                       std::span<void*> arguments) {
  const Options& options = launch.target.options;
  const bool awaited = std::exchange(awaited_in, std::nullopt) == launch.stream;
  const bool promised = options.dependent_launch && launch.followed && !grid.writes_weights;
  const bool always = options.dependent_launch && options.any_neighbour;
  ptx::Successor successor{promised || always};
  arguments.back() = &successor;

  if (!options.dependent_launch || always) {
    NG_TRY(enqueue(kernel, grid, launch.stream, arguments, always));
  } else {
    CapturedLaunch captured({kernel, grid, launch.gemm_us}, launch);
    const bool dependent = awaited || captured.follow_our_kernel();
    Status status = enqueue(kernel, grid, launch.stream, arguments, dependent);
    captured.finish(status.ok(), dependent);
    NG_TRY(std::move(status));
  }
  if (promised) awaited_in = launch.stream;
  return {};
}

}  // namespace ng::cuda
