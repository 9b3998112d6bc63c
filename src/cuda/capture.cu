#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "cuda/capture.cuh"

// CUDA 13 gave the plain names to the forms that take edge data.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#undef cudaStreamUpdateCaptureDependencies
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaGraphNodeGetDependentNodes cudaGraphNodeGetDependentNodes_v2
#endif

namespace ng::cuda {
namespace {

// Different GEMMs that take longer than this lose by overlapping.
constexpr double kLongGemmUs = 50;

// TRIAL: a race between the ways decides, and the others go.
bool on_trial(const char* word) {
  const char* words = std::getenv("NARROWGEMM_PDL_TRIAL");
  return words != nullptr && std::strstr(words, word) != nullptr;
}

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

bool has_no_successor(cudaGraphNode_t node) {
  size_t count = 1;
  return succeeds(cudaGraphNodeGetDependentNodes(node, nullptr, nullptr, &count)) && count == 0;
}

// Qwen3-8B's different GEMMs, back to back on an H200, lose up to 4% by overlapping where they
// share SMs (M <= 32) and 7% where they are long (M = 1024). They gain up to 5% in between.
bool gains_from_overlap(const KernelNode& first, const KernelNode& second,
                        const DeviceInfo& device) {
  const auto is_gemm = [](const KernelNode& node) {
    return node.gemm_us > 0 && node.grid.shared_bytes > 0;
  };
  if (!is_gemm(first) || !is_gemm(second)) return true;
  if (first.kernel == second.kernel && first.gemm_us == second.gemm_us) return true;
  const int shared = first.grid.shared_bytes + second.grid.shared_bytes + 2 * kReservedSharedBytes;
  return shared > device.shared_bytes_per_sm &&
         std::max(first.gemm_us, second.gemm_us) < kLongGemmUs;
}

bool set_cluster(const KernelNode& node) {
  if (node.grid.cluster == 1) return true;
  cudaLaunchAttributeValue value{};
  value.clusterDim = {static_cast<unsigned>(node.grid.cluster), 1, 1};
  return succeeds(
      cudaGraphKernelNodeSetAttribute(node.handle, cudaLaunchAttributeClusterDimension, &value));
}

// CUDA does not say that new parameters leave a node's attributes alone. So the cluster is set
// again, and once beforehand to see that it can be.
void release_successor(const KernelNode& node) {
  cudaKernelNodeParams params{};
  if (!succeeds(cudaGraphKernelNodeGetParams(node.handle, &params)) ||
      params.kernelParams == nullptr || !set_cluster(node)) {
    return;
  }
  std::vector<void*> arguments(params.kernelParams, params.kernelParams + node.parameters);
  ptx::Successor successor{1};
  arguments.back() = &successor;
  params.func = const_cast<void*>(node.kernel);
  params.kernelParams = arguments.data();
  params.extra = nullptr;
  if (succeeds(cudaGraphKernelNodeSetParams(node.handle, &params))) set_cluster(node);
}

// TRIAL
bool attach_by(cudaStream_t stream, cudaGraphNode_t node, const cudaGraphEdgeData& edge) {
  return succeeds(cudaStreamUpdateCaptureDependencies(stream, &node, &edge, 1,
                                                      cudaStreamSetCaptureDependencies));
}

}  // namespace

CapturedLaunch::CapturedLaunch(const KernelNode& node, const Launch& launch)
    : node_(node), stream_(static_cast<cudaStream_t>(launch.stream)), target_(launch.target) {
  const std::optional<Tail> tail = find_tail(stream_);
  if (!tail) return;
  capturing_ = true;
  // After a fork, the earlier kernel has another successor, which may be another library's.
  const auto latest = latest_nodes(tail->capture).extract(stream_);
  if (latest && latest.mapped().handle == tail->node && has_no_successor(tail->node)) {
    predecessor_ = latest.mapped();
  }
}

bool CapturedLaunch::follow_our_kernel() {
  if (!predecessor_) return false;
  const bool gains =
      on_trial("always") || gains_from_overlap(*predecessor_, node_, *target_.device);
  if (!gains || on_trial("late")) return !on_trial("serial");
  if (on_trial("port")) {
    // By this port, a kernel may start before its predecessor's predecessor has ended.
    if (target_.options.constant_weights && predecessor_->started_early) return true;
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortLaunchCompletion;
    edge.type = cudaGraphDependencyTypeProgrammatic;
    replaced_edge_ = attach_by(stream_, predecessor_->handle, edge);
    return false;
  }
  releases_predecessor_ = true;
  return true;
}

void CapturedLaunch::finish(bool launched) {
  if (!launched && replaced_edge_) attach_by(stream_, predecessor_->handle, {});
  if (!launched || !capturing_) return;
  if (releases_predecessor_) release_successor(*predecessor_);
  const std::optional<Tail> tail = find_tail(stream_);
  if (!tail || tail->node == nullptr || node_.grid.writes_weights) return;
  node_.handle = tail->node;
  node_.started_early = predecessor_.has_value();
  latest_nodes(tail->capture)[stream_] = node_;
}

}  // namespace ng::cuda
