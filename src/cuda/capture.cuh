// Dependent launch between two of our calls. Only a graph under capture shows that they are
// neighbours, and only there can the earlier kernel still be changed. A failed query means no
// overlap.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <optional>

#include "cuda/launch.cuh"

namespace ng::cuda {

struct KernelNode {
  const void* kernel = nullptr;
  Grid grid;
  size_t parameters = 0;
  double gemm_us = 0;
  cudaGraphNode_t handle = nullptr;
  bool started_early = false;
};

// One launch, in a stream that may be under capture.
class CapturedLaunch {
 public:
  CapturedLaunch(const KernelNode& node, const Launch& launch);

  // It comes before the launch, and returns whether that should be a dependent one.
  bool follow_our_kernel();
  // It comes after the launch.
  void finish(bool launched);

 private:
  KernelNode node_;
  cudaStream_t stream_;
  const Target& target_;
  bool capturing_ = false;
  std::optional<KernelNode> predecessor_;
  bool releases_predecessor_ = false;
  bool replaced_edge_ = false;
};

}  // namespace ng::cuda
