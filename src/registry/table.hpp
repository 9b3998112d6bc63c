// The table of every kernel that the library knows, built or not.
#pragma once

#include <vector>

#include "core/kernel.hpp"

namespace ng::registry {

// What does not depend on a kernel's problem type.
struct Entry {
  const KernelInfo* info = nullptr;
  bool built = false;
};

template <class Problem>
std::vector<Entry> entries_of(const std::vector<Kernel<Problem>>& kernels) {
  std::vector<Entry> entries;
  entries.reserve(kernels.size());
  for (const auto& kernel : kernels) entries.push_back({&kernel.info, bool{kernel.launch}});
  return entries;
}

// Defined for the problem types that table.cpp lists.
template <class Problem>
const std::vector<Kernel<Problem>>& kernels_for();

const std::vector<Entry>& all_kernels();

}  // namespace ng::registry
