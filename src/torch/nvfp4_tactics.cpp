// The NVFP4 product with a caller's workspace and a numbered tactic, as FlashInfer's callers want.
// A tactic is a rank among the planner's candidates, so each is valid on every device. It is looked
// up here, and not in Python, so that a compiled graph can hold it.
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "torch/operation.hpp"

namespace ng::binding {
namespace {

struct Args {
  size_t size;
  ng_tensor x;
  ng_tensor x_scale;
  ng_tensor w;
  ng_tensor w_scale;
  ng_tensor alpha;
  ng_tensor out;
  ng_tensor workspace;  // Contiguous bytes on the device of x.
  int32_t tactic;
};

ng_nvfp4_gemm_args gemm_args(const Args& args) {
  ng_nvfp4_gemm_args gemm{};
  gemm.size = sizeof(gemm);
  gemm.x = args.x;
  gemm.x_scale = args.x_scale;
  gemm.w = args.w;
  gemm.w_scale = args.w_scale;
  gemm.device_alpha = args.alpha;
  gemm.out = args.out;
  return gemm;
}

// The addresses of a tensor's first byte and, if its elements have at most `bytes`, of its end.
std::pair<uintptr_t, uintptr_t> address_range(const ng_tensor& tensor, int64_t bytes) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.ndim; ++dim) last += (tensor.shape[dim] - 1) * tensor.strides[dim];
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  return {start, start + static_cast<uintptr_t>((last + 1) * bytes)};
}

// A workspace that cannot serve is left alone, and the binding then allocates a temporary.
void lend_workspace(const Args& args, ng_call& call) {
  const ng_tensor& workspace = args.workspace;
  if (workspace.dtype != NG_UINT8 || workspace.ndim != 1 || workspace.strides[0] != 1 ||
      workspace.device != args.x.device) {
    return;
  }
  const auto [start, end] = address_range(workspace, 1);
  for (const ng_tensor* tensor :
       {&args.x, &args.x_scale, &args.w, &args.w_scale, &args.alpha, &args.out}) {
    const int64_t bytes = tensor->dtype == NG_FLOAT32 ? 4 : tensor == &args.out ? 2 : 1;
    const auto [first, last] = address_range(*tensor, bytes);
    if (first < end && start < last) return;
  }
  const uintptr_t skipped = -start % 16;
  if (skipped >= end - start) return;
  call.scratch = static_cast<char*>(workspace.data) + skipped;
  call.scratch_bytes = end - start - skipped;
}

ng_status find_label(const ng_nvfp4_gemm_args& gemm, const ng_call& call,
                     const ng_device_info* device, int32_t tactic, std::string& label) {
  std::vector<std::string> labels;
  ng_plan plan{};
  plan.size = sizeof(plan);
  plan.device = device;
  plan.context = &labels;
  plan.visit = [](void* context, const char* candidate, double /*us*/, const char* refusal) {
    if (refusal == nullptr) static_cast<decltype(labels)*>(context)->emplace_back(candidate);
  };
  const ng_status status = ng_nvfp4_gemm_plan(&gemm, &call, &plan);
  label = labels.empty() ? "" : labels[static_cast<size_t>(tactic) % labels.size()];
  return status;
}

// Listing the candidates takes longer than a small product. A remembered label is dropped when the
// planner's own choice changes, or when it no longer runs.
ng_status remembered_label(const ng_nvfp4_gemm_args& gemm, ng_call& call, int32_t tactic) {
  struct Entry {
    std::string chosen;
    std::string label;
  };
  constexpr size_t kCapacity = 4096;
  thread_local std::map<std::array<int64_t, 6>, Entry> entries;

  ng_plan plan{};
  plan.size = sizeof(plan);
  if (const ng_status status = ng_nvfp4_gemm_plan(&gemm, &call, &plan); status != NG_OK) {
    return status;
  }
  if (entries.size() >= kCapacity) entries.clear();
  const int64_t* out = gemm.out.shape;
  Entry& entry = entries[{gemm.x.device, tactic, gemm.x.shape[gemm.x.ndim - 1], out[0], out[1],
                          gemm.out.ndim == 3 ? out[2] : -1}];
  const std::string chosen = plan.label;
  ng_call forced = call;
  forced.kernel = entry.label.c_str();
  ng_status status = NG_OK;
  if (entry.chosen != chosen || ng_nvfp4_gemm_plan(&gemm, &forced, &plan) != NG_OK) {
    status = find_label(gemm, call, nullptr, tactic, entry.label);
    entry.chosen = chosen;
  }
  call.kernel = entry.label.c_str();
  return status;
}

ng_status run_tactic(const Args* args, const ng_call* given) {
  const ng_nvfp4_gemm_args gemm = gemm_args(*args);
  ng_call call = *given;
  lend_workspace(*args, call);
  const ng_status status = args->tactic > 0 ? remembered_label(gemm, call, args->tactic) : NG_OK;
  return status != NG_OK ? status : ng_nvfp4_gemm(&gemm, &call);
}

ng_status plan_tactic(const Args* args, const ng_call* given, ng_plan* plan) {
  const ng_nvfp4_gemm_args gemm = gemm_args(*args);
  ng_call call = *given;
  std::string label;
  ng_status status = NG_OK;
  if (args->tactic > 0 && plan->device == nullptr) {
    status = remembered_label(gemm, call, args->tactic);
  } else if (args->tactic > 0) {
    status = find_label(gemm, call, plan->device, args->tactic, label);
    call.kernel = label.c_str();
  }
  return status != NG_OK ? status : ng_nvfp4_gemm_plan(&gemm, &call, plan);
}

const Binding<Args, run_tactic, plan_tactic> kNvfp4GemmWithTactic(
    "nvfp4_gemm_with_tactic", {
                                  input("x", &Args::x),
                                  input("x_scale", &Args::x_scale),
                                  input("w", &Args::w),
                                  input("w_scale", &Args::w_scale),
                                  input("alpha", &Args::alpha),
                                  output("out", &Args::out),
                                  optional_output("workspace", &Args::workspace),
                                  integer("tactic", &Args::tactic),
                              });

}  // namespace
}  // namespace ng::binding
