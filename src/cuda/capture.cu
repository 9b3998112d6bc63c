#include <unordered_map>

#include "cuda/capture.cuh"

// CUDA 13 gave the plain names to the forms that take edge data.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#undef cudaStreamUpdateCaptureDependencies
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

namespace ng::cuda {
namespace {

bool succeeds(cudaError_t error) {
  if (error != cudaSuccess) cudaGetLastError();
  return error == cudaSuccess;
}

// Where the stream's next node will attach.
struct Tail {
  unsigned long long capture = 0;
  cudaGraphNode_t node = nullptr;  // Null unless it is one node, by an ordinary edge.
};

std::optional<Tail> find_tail(cudaStream_t stream) {
  if (stream == nullptr) return std::nullopt;  // The legacy stream cannot be captured.
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  Tail tail;
  if (!succeeds(cudaStreamGetCaptureInfo(stream, &status, &tail.capture, nullptr, &nodes, &edges,
                                         &count)) ||
      status != cudaStreamCaptureStatusActive) {
    return std::nullopt;
  }
  if (count == 1 && (edges == nullptr || (edges->type == 0 && edges->from_port == 0))) {
    tail.node = nodes[0];
  }
  return tail;
}

// This thread's latest kernel in each stream. A capture's number is never used again.
std::unordered_map<cudaStream_t, KernelNode>& latest_nodes(unsigned long long capture) {
  thread_local unsigned long long current = 0;
  thread_local std::unordered_map<cudaStream_t, KernelNode> nodes;
  if (capture != current) nodes.clear();
  current = capture;
  return nodes;
}

bool fit_on_one_sm(const KernelNode& first, const KernelNode& second, const DeviceInfo& device) {
  return first.grid.shared_bytes + second.grid.shared_bytes + 2 * kReservedSharedBytes <=
         device.shared_bytes_per_sm;
}

// The blocks of an early launch land on SMs in the order in which those become free. A layer's
// different GEMMs, back to back on an H200, lose up to 10% by that.
bool gains_from_overlap(const KernelNode& first, const KernelNode& second) {
  const auto is_gemm = [](const KernelNode& node) {
    return node.gemm_us > 0 && node.grid.shared_bytes > 0;
  };
  if (!is_gemm(first) || !is_gemm(second)) return true;
  return first.kernel == second.kernel && first.gemm_us == second.gemm_us;
}

bool attach(cudaStream_t stream, cudaGraphNode_t* nodes, const cudaGraphEdgeData* edges,
            size_t count) {
  return succeeds(cudaStreamUpdateCaptureDependencies(stream, nodes, edges, count,
                                                      cudaStreamSetCaptureDependencies));
}

}  // namespace

CapturedLaunch::CapturedLaunch(const KernelNode& node, const Launch& launch)
    : node_(node), stream_(static_cast<cudaStream_t>(launch.stream)), target_(launch.target) {
  const std::optional<Tail> tail = find_tail(stream_);
  if (!tail) return;
  capturing_ = true;
  node_.before = tail->node;
  const auto latest = latest_nodes(tail->capture).extract(stream_);
  if (latest && latest.mapped().handle == tail->node) predecessor_ = latest.mapped();
}

bool CapturedLaunch::follow_our_kernel() {
  if (!predecessor_) return false;
  const KernelNode& earlier = *predecessor_;
  // A dependent launch without a release starts as the earlier kernel's CTAs exit.
  if (!gains_from_overlap(earlier, node_)) return true;
  // Start once the earlier kernel has. If that is still waiting, also await its predecessor, which
  // may be writing constant weights. Without that, small kernels pile up and lose 6 to 16%.
  const bool both = earlier.starts_early && (target_.options.constant_weights ||
                                             fit_on_one_sm(earlier, node_, *target_.device));
  if (both && earlier.before == nullptr) return true;
  cudaGraphNode_t nodes[]{earlier.handle, earlier.before};
  cudaGraphEdgeData edges[2]{};
  edges[0].from_port = cudaGraphKernelNodePortLaunchCompletion;
  edges[0].type = cudaGraphDependencyTypeProgrammatic;
  node_.starts_early = attach(stream_, nodes, edges, both ? 2 : 1);
  return false;
}

void CapturedLaunch::finish(bool launched, bool dependent) {
  if (!launched && node_.starts_early) attach(stream_, &node_.before, nullptr, 1);
  if (!launched || !capturing_) return;
  const std::optional<Tail> tail = find_tail(stream_);
  if (!tail || tail->node == nullptr || node_.grid.writes_weights) return;
  node_.handle = tail->node;
  node_.starts_early |= dependent;
  latest_nodes(tail->capture)[stream_] = node_;
}

}  // namespace ng::cuda
