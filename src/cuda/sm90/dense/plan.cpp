#include "cuda/sm90/dense/plan.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/dense/costs.hpp"

namespace ng::sm90::dense {
namespace {

// The timings behind the costs are short bursts without PDL, and these make up for that. With few
// tokens, the stream loop's blocks are small enough to overlap their neighbours. A prefill runs at
// the GPU's power limit, where waiting for a peer costs nothing and multicast saves power.
constexpr int kFewTokens = 8;
constexpr double kOverlapUs = 1.0;
constexpr double kOverlapShare = 0.2;  // The most that this gains a short kernel.
constexpr int kPrefillTokens = 2048;

const char* scale_refusal(const GemmProblem& problem, const Design& design) {
  if (!design.scales_stages()) return nullptr;
  const Matrix& scales = problem.x.scales;
  if (scales.dtype != NG_FLOAT32 || problem.w.scales.dtype != NG_FLOAT32) {
    return "it only reads FP32 scales";
  }
  if (problem.w.row_offset != 0) return "the weight starts half-way into a scale block along N";
  const Matrix columns{scales.data, NG_FLOAT32, 0, scale_pitch(problem), 1};
  if ((problem.m > 1 && scales.row_stride != 1) || !suits_tma(columns, problem.m)) {
    return "the columns of x's scales must be contiguous, and start at multiples of 16 bytes";
  }
  return nullptr;
}

// One stage of a tile of which so many slabs hold tokens.
double stage_us(const DenseCosts& costs, const Design& design, double slabs, double tokens) {
  const double tensor = slabs * (design.rows * costs.tensor_per_row + costs.tensor_per_slab +
                                 design.runs() * costs.per_run);
  const double step = design.overlaps
                          ? costs.overlapped_chain + design.rows * costs.overlapped_chain_per_row
                          : costs.chain + design.rows * costs.chain_per_row;
  const double chain =
      design.slabs_per_consumer() * step * (design.scales_stages() ? 1 : costs.unscaled);
  const double load = (tokens + design.rows) * kStageRowBytes * costs.sm_per_byte;
  return blend(costs.stage_blend, {tensor, chain, load, costs.latency / (design.stages() - 1)});
}

// The bounds are those of the other loops (cost_model.cpp).
double estimate_us(const DenseCosts& costs, const GemmProblem& problem, const Design& design,
                   const Order& order, bool shares, const Target& target) {
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const double stages = std::ceil(static_cast<double>(problem.k) / kStageRowBytes);
  const double k_bytes = stages * kStageRowBytes;
  const double tokens = std::min<double>(m, design.tokens);
  // A warpgroup computes all of its slabs if the first holds tokens.
  const auto slabs_of = [&](double live) {
    return std::min<double>(std::ceil(live / kSlab), design.consumers) *
           design.slabs_per_consumer();
  };
  const double outputs = tokens * design.rows;
  const double rounds = ceil_div(order.items, order.clusters);
  const double waiting = order.cluster.m > 1 ? costs.weight_multicast_stage : costs.multicast_stage;
  const double stage = stage_us(costs, design, slabs_of(tokens), tokens) *
                       (1 + (shares && problem.m < kPrefillTokens ? waiting : 0));
  const double sm =
      rounds * (stages * stage + costs.epilogue + outputs * costs.epilogue_per_output);

  const double weight_bytes = order.items * k_bytes * design.rows * order.cluster.n;
  const double token_bytes =
      std::ceil(n / design.rows) / (shares ? order.cluster.n : 1) * m * k_bytes;
  const double idle = 1 - order.items * order.cluster.size() / (rounds * target.sms());
  const double again = m > design.tokens * order.cluster.m ? n * costs.reread_cost : 0;
  const double memory = ((n + again + m) * k_bytes + m * n * 2 * costs.write_cost) *
                        (1 + idle * costs.idle_cost) /
                        (target.device->memory_gb_per_s * 1e3 * costs.memory_efficiency);
  const double slabs =
      std::floor(m / design.tokens) * design.slabs() + slabs_of(std::fmod(m, design.tokens));
  const double power =
      slabs * kSlab * n * stages * costs.power_per_output / target.device->sm_count +
      (token_bytes + weight_bytes) * costs.power_per_l2_byte;
  const double body = blend(costs.blend, {sm, weight_bytes * costs.l2_per_byte, memory, power});
  const bool overlaps_less = problem.m <= kFewTokens && design.scales_stages();
  return body + costs.launch + outputs * costs.tail_per_output +
         (shares ? costs.multicast_launch : 0) +
         (overlaps_less ? std::min(kOverlapUs, kOverlapShare * body) : 0);
}

const char* operand_refusal(const GemmProblem& problem, const Design& design) {
  if (const char* reason = recipe_refusal(problem, design.recipe())) return reason;
  if (const char* reason = scale_refusal(problem, design)) return reason;
  const int64_t tiles = ceil_div(problem.m, design.tokens) * ceil_div(problem.n, design.rows);
  return tiles > kMaxItems ? "the output has too many tiles" : nullptr;
}

const char* output_refusal(const GemmProblem& problem) {
  const Matrix& out = problem.epilogue.out;
  const Matrix& addend = problem.epilogue.addend;
  if (out.dtype == NG_FLOAT32 || !stores_vectors(problem, 8) || !suits_tma(out, problem.n)) {
    return "it only writes 16-bit rows of aligned 16-byte vectors";
  }
  if (addend.present() && (addend.dtype != out.dtype || !has_aligned_rows(addend, 16))) {
    return "it only takes an addend of the output's type, in rows of aligned 16-byte vectors";
  }
  return nullptr;
}

const char* configure(const GemmProblem& problem, const Design& design, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = operand_refusal(problem, design)) return reason;
  if (const char* reason = output_refusal(problem)) return reason;
  const int64_t rows = ceil_div(problem.m, design.tokens);
  const int64_t cols = ceil_div(problem.n, design.rows);
  const int blocks = resident_blocks(design.shared_bytes(), 1, *target.device);
  for (const Cluster cluster : {Cluster{1, 1}, Cluster{2, 1}, Cluster{1, 2}}) {
    const int capacity = resident_clusters(cluster.size(), blocks, target);
    if (capacity == 0 || rows % cluster.m != 0 || cols % cluster.n != 0) continue;
    const Order order = order_of(problem, design, cluster, capacity);
    configs.push_back({.values = {cluster.m, cluster.n},
                       .estimated_us = estimate_us(kDenseCosts, problem, design, order,
                                                   cluster.size() > 1, target)});
  }
  return nullptr;
}

// Finishers that take longer than a tile's stages hold up the next. The last tile has nothing to
// hide behind, so the consumers join in.
double gating_us(const GemmProblem& problem, const Design& design, const Order& order) {
  constexpr double kExchangeUs = 1.4;
  // Of the finishers' time, for the issue slots that they take. Overlapped consumers have fewer.
  const double exposed = design.overlaps ? 0.5 : 0.2;
  const auto tokens = static_cast<double>(std::min<int64_t>(problem.m, design.tokens));
  const double finishing = finishing_us(problem.gating, tokens);
  const double computing = static_cast<double>(problem.x_scale_cols()) *
                           stage_us(kDenseCosts, design, design.slabs(), tokens);
  const double earlier = ceil_div(order.items, order.clusters) - 1;
  return earlier * std::max(exposed * finishing, finishing - computing) + kExchangeUs +
         finishing / 2;
}

const char* configure_gated(const GemmProblem& problem, const Design& design, const Target& target,
                            std::vector<Config>& configs) {
  if (const char* reason = gating_refusal(problem)) return reason;
  if (const char* reason = operand_refusal(problem, design)) return reason;
  const int blocks = resident_blocks(design.shared_bytes(), 1, *target.device);
  const int capacity = resident_clusters(kGatedCluster.size(), blocks, target);
  if (capacity == 0) return "it needs two SMs";
  const Order order = order_of(problem, design, kGatedCluster, capacity);
  for (const int multicast : {0, 1}) {
    const double us = estimate_us(kDenseCosts, problem, design, order, multicast != 0, target);
    configs.push_back(
        {.values = {multicast}, .estimated_us = us + gating_us(problem, design, order)});
  }
  return nullptr;
}

KernelInfo describe(const Design& design) {
  const Recipe recipe = design.recipe();
  return {
      .name = format("sm90_dense_%s_%dx%d", recipe.name, design.tokens, design.rows),
      .operation = pairing_of(recipe.w).operation,
      .formats = recipe.formats,
      .requirements =
          "a 16-bit output; rows of x, w and out, and columns of x's block scales, "
          "contiguous and at multiples of 16 bytes",
      .tags = "wgmma tma throughput",
      .parameters = {"cluster_m", "cluster_n"},
      .takes = {{pairing_of(recipe.w).x}, {recipe.w}, {GroupLayout::kDense}},
  };
}

KernelInfo describe_gated(const Design& design) {
  KernelInfo info = describe(design);
  info.name = format("sm90_gated_dense_%s_%dx%d", design.recipe().name, design.tokens, design.rows);
  info.requirements = "an activation of BF16; N a multiple of 256; operands as for sm90_dense";
  info.parameters = {"multicast"};
  info.takes.addend = false;
  info.takes.gatings = {Scaling::kNone, Scaling::kGroup, Scaling::kGiven};
  return info;
}

}  // namespace

std::vector<Kernel<GemmProblem>> gated_kernels() {
  const auto start = [](const GemmProblem& problem, auto design, const auto& config,
                        const Launch& launch) {
    return launch_gated(problem, design, config.values[0] != 0, launch);
  };
  return kernels_of(kGatedDesigns, describe_gated, configure_gated, start);
}

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const auto start = [](const GemmProblem& problem, auto design, const auto& config,
                        const Launch& launch) {
    const Cluster cluster{static_cast<uint8_t>(config.values[0]),
                          static_cast<uint8_t>(config.values[1])};
    return launch_gemm(problem, design, cluster, launch);
  };
  return kernels_of(kDesigns, describe, configure, start);
}

}  // namespace ng::sm90::dense
