#include "cpu/levels.hpp"

#include <array>

namespace ng::cpu {
namespace {

// The planner takes the first of equals. The BF16 level measured slower than AVX-512, so it
// comes after the plain one, which is always there, and runs only when it is forced.
constexpr std::array kPreference{Level::kAvx512, Level::kAvx2, Level::kPlain, Level::kAvx512Bf16};

Level highest_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which Clang cannot ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Level::kPlain;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return Level::kAvx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? Level::kAvx512Bf16 : Level::kAvx512;
#else
  return Level::kPlain;
#endif
}

}  // namespace

bool processor_has(Level level) {
  static const Level highest = highest_level();
  return level <= highest;
}

void add_levels(std::vector<Config>& configs, Level highest) {
  for (const Level level : kPreference) {
    if (level <= highest && processor_has(level)) {
      configs.push_back({.values = {static_cast<int>(level)}});
    }
  }
}

}  // namespace ng::cpu
