// The choice of each token's experts, and its arithmetic for the host and the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "core/formats.hpp"
#include "core/grouping.hpp"
#include "core/plan_key.hpp"
#include "core/quant_arithmetic.hpp"
#include "core/status.hpp"
#include "narrowgemm/route.h"

namespace ng {

inline constexpr const char* kRoute = "route";

// A value as a number that is greater for the better of two. It is never 0, which stands for none.
using Order = uint32_t;

NG_HOST_DEVICE Order order_of(float value) {
  constexpr uint32_t kZero = 0x80000000;
  const uint32_t magnitude = magnitude_bits(value);
  if (magnitude > detail::kInfinity) return kZero + detail::kQuietNan;
  return value < 0 ? kZero - magnitude : kZero + magnitude;
}

NG_HOST_DEVICE float value_of(Order order) {
  constexpr uint32_t kZero = 0x80000000;
  return order < kZero ? -bits_to_float(kZero - order) : bits_to_float(order - kZero);
}

// Likewise with an index below 2^16, of which the lower wins a tie.
using RankKey = uint64_t;

NG_HOST_DEVICE RankKey rank_key(Order order, int index) {
  return RankKey{order} << 16 | (0xFFFF - index);
}
NG_HOST_DEVICE Order order_in(RankKey key) { return static_cast<Order>(key >> 16); }
NG_HOST_DEVICE int index_of(RankKey key) { return 0xFFFF - static_cast<int>(key & 0xFFFF); }

// A GPU's exact division would be a good part of routing's time. This one is within 2 ulp, and 0
// for a divisor above 2^126.
NG_HOST_DEVICE float near_quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

// A softmax's score is exp(logit - shift) / total.
struct Softmax {
  float shift = 0;
  float total = 1;
};

// Arguments are already checked, and there are tokens. Vectors are indexed by column.
struct RouteProblem {
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  int shared_experts = 0;
  int groups = 1;
  int top_groups = 1;
  int table_rows = 0;
  ng_scoring scoring = NG_SCORING_SOFTMAX;
  bool renormalize = false;
  bool shared_gates = false;
  float scale = 1;
  Matrix logits;
  Matrix ids;
  Matrix weights;
  Matrix bias;  // This and the rest are optional.
  Matrix selection_bias;
  Matrix expert_scale;
  Matrix table;
  Matrix token_ids;
  Matrix padding;

  NG_HOST_DEVICE constexpr int cols() const {
    return experts + (shared_gates ? shared_experts : 0);
  }

  // Otherwise any shift will do, and the total cancels.
  NG_HOST_DEVICE constexpr bool needs_whole_softmax() const {
    return scoring == NG_SCORING_SOFTMAX &&
           (!renormalize || selection_bias.present() || table.present());
  }

  NG_HOST_DEVICE static float sigmoid(float logit) { return near_quotient(1, 1 + expf(-logit)); }

  NG_HOST_DEVICE float score(float logit, const Softmax& softmax) const {
    if (scoring == NG_SCORING_SOFTMAX)
      return near_quotient(expf(logit - softmax.shift), softmax.total);
    if (scoring == NG_SCORING_SIGMOID) return sigmoid(logit);
    return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
  }

  // From a group's best two experts, of which the second may be none.
  NG_HOST_DEVICE RankKey group_key(Order best, Order second, int group) const {
    const bool adds = selection_bias.present() && second != 0;
    return rank_key(order_of(value_of(best) + (adds ? value_of(second) : 0)), group);
  }

  // An expert, or kNoGroup.
  NG_HOST_DEVICE int listed_expert(int token, int choice) const {
    const int row = group_or_none(load_index(token_ids, 0, token), table_rows);
    return row == kNoGroup ? kNoGroup : group_or_none(load_index(table, row, choice), experts);
  }

  // `sum` is that of the token's chosen scores. `expert` may be kNoGroup.
  NG_HOST_DEVICE void write_choice(int token, int choice, int expert, float score,
                                   float sum) const {
    float weight = (renormalize ? near_quotient(score, sum + 1e-20F) : score) * scale;
    if (expert == kNoGroup) {
      weight = 0;
    } else if (expert_scale.present()) {
      weight *= load_float(expert_scale, 0, 0, expert);
    }
    write(token, choice, expert, weight);
  }

  NG_HOST_DEVICE void write_shared(int token, int index) const {
    const int expert = experts + index;
    float weight = 1;
    if (shared_gates) {
      const float term = bias.present() ? load_float(bias, 0, 0, expert) : 0;
      weight = sigmoid(load_float(logits, 0, token, expert) + term);
    }
    write(token, top_k + index, expert, weight);
  }

  NG_HOST_DEVICE void write_padding(int token, int col) const { write(token, col, kNoGroup, 0); }

 private:
  NG_HOST_DEVICE void write(int token, int col, int expert, float weight) const {
    *ids.at<int32_t>(0, token, col) = expert;
    *weights.at<float>(0, token, col) = weight;
  }
};

inline void add_to_key(PlanKey& key, const RouteProblem& problem) {
  key.add(problem.tokens, problem.experts, problem.selection_bias.present(),
          problem.top_groups < problem.groups);
}

inline std::string describe(const RouteProblem& problem) {
  return format("%d tokens and %d of %d experts", problem.tokens, problem.top_k, problem.experts);
}

}  // namespace ng
