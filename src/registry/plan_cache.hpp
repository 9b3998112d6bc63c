// The plans that one thread has made, so that a repeated problem costs one look-up.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <unordered_map>

#include "core/plan_key.hpp"
#include "registry/planner.hpp"

namespace ng::registry {

class PlanCache {
 public:
  // A few MiB. A full cache starts afresh: planning again costs little, and hits keep no order.
  static constexpr size_t kCapacity = 4096;

  // `forced` is the call's own label, of which a key holds only a hash. The result is valid
  // until the next insertion.
  const Plan* find(const PlanKey& key, std::string_view forced) const {
    const auto found = plans_.find(key);
    return found != plans_.end() && found->second.forced == forced ? &found->second.plan : nullptr;
  }

  void insert(const PlanKey& key, std::string_view forced, const Plan& plan) {
    if (plans_.size() >= kCapacity) plans_.clear();
    plans_[key] = {std::string(forced), plan};
  }

  size_t size() const { return plans_.size(); }

 private:
  struct Slot {
    std::string forced;
    Plan plan;
  };
  struct Hash {
    size_t operator()(const PlanKey& key) const noexcept { return key.hash(); }
  };

  std::unordered_map<PlanKey, Slot, Hash> plans_;
};

}  // namespace ng::registry
