// Dependent launch between two of our calls. Only a graph under capture shows that they are
// neighbours. The earlier kernel must not release its successors, since a fork may yet give it one
// of another library's, so the overlap belongs to the edge. A failed query means no overlap.
#pragma once

#include <cuda_runtime.h>

#include <optional>

#include "cuda/launch.cuh"

namespace ng::cuda {

struct KernelNode {
  const void* kernel = nullptr;
  Grid grid;
  double gemm_us = 0;
  cudaGraphNode_t handle = nullptr;
  bool starts_early = false;
  cudaGraphNode_t before = nullptr;  // Its one predecessor, if it has only one.
};

// One launch, in a stream that may be under capture.
class CapturedLaunch {
 public:
  CapturedLaunch(const KernelNode& node, const Launch& launch);

  // It comes before the launch, and returns whether that should be a dependent one.
  bool follow_our_kernel();
  // It comes after the launch.
  void finish(bool launched, bool dependent);

 private:
  KernelNode node_;
  cudaStream_t stream_;
  const Target& target_;
  bool capturing_ = false;
  std::optional<KernelNode> predecessor_;
};

}  // namespace ng::cuda
