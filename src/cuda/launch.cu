#include "cuda/launch.cuh"

namespace ng::cuda {

Status launch_function(const void* kernel, const Grid& grid, const Launch& launch,
                       std::span<void*> arguments) {
  const Options& options = launch.target.options;
  const bool dependent = options.dependent_launch && options.any_neighbour;
  ptx::Successor successor{dependent};
  arguments.back() = &successor;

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
                                  static_cast<cudaStream_t>(launch.stream),
                                  attributes,
                                  count};
  return check(cudaLaunchKernelExC(&config, kernel, arguments.data()), "to launch a kernel");
}

}  // namespace ng::cuda
