// What a GEMM kernel declares that it takes. The planner offers it nothing else.
#pragma once

#include <algorithm>
#include <vector>

#include "core/gemm_problem.hpp"

namespace ng {

struct GemmSupport {
  std::vector<Format> x{};
  std::vector<Format> w{};
  std::vector<GroupLayout> groupings{GroupLayout::kDense};
  bool addend = true;
  std::vector<Scaling> gatings{};  // How it can store an activation's result.
  bool gather = false;
  bool fusion = false;
};

inline std::vector<Format> every_format() {
  std::vector<Format> all(kFormats.size());
  std::ranges::transform(kFormats, all.begin(), &NamedFormat::format);
  return all;
}

inline std::vector<GroupLayout> every_grouping() {
  using enum GroupLayout;
  return {kDense, kBatch, kMasked, kEnds, kRowIndices};
}

// Why the problem is outside of it, or null.
inline const char* refusal_of(const GemmSupport& takes, const GemmProblem& problem) {
  const auto lacks = [](const auto& list, const auto& item) {
    return std::ranges::find(list, item) == list.end();
  };
  if (lacks(takes.w, problem.w.format)) return "it is for weights of another format";
  if (lacks(takes.x, problem.x.format)) return "it is for activations of another format";
  if (lacks(takes.groupings, problem.grouping.layout)) {
    return problem.grouping.present() ? "it does not take this grouping" : "it is for groups";
  }
  if (problem.gating.present() && lacks(takes.gatings, problem.gating.scaling)) {
    return takes.gatings.empty() ? "it applies no activation"
                                 : "it does not store an activation's result in this format";
  }
  if (problem.fusion != nullptr && !takes.fusion) return "it does not do the steps around a GEMM";
  if (problem.gather.present() && !takes.gather) return "it does not gather rows";
  return problem.epilogue.addend.present() && !takes.addend ? "it takes no addend" : nullptr;
}

}  // namespace ng
