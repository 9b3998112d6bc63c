#include "cpu/levels.hpp"

#include <array>

#ifdef NG_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ng::cpu {
namespace {

// The planner takes the first of equals. The BF16 level measured slower than AVX-512, so it
// comes after the plain one, which is always there, and runs only when it is forced.
constexpr std::array kPreference{Level::kAmx, Level::kAvx512, Level::kAvx2, Level::kPlain,
                                 Level::kAvx512Bf16};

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

// The permission holds for all threads and for forked children. It makes signal frames larger, so
// Linux refuses it if a thread has too small a signal stack, and afterwards refuses such stacks.
bool obtain_amx() {
#ifdef NG_AMX
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr long kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

bool processor_has(Level level) {
  static const Level highest = highest_level();
  if (level != Level::kAmx) return level <= highest;
  static const bool amx = highest == Level::kAvx512Bf16 && obtain_amx();
  return amx;
}

void add_levels(std::vector<Config>& configs, Level highest) {
  for (const Level level : kPreference) {
    if (level <= highest && processor_has(level)) {
      configs.push_back({.values = {static_cast<int>(level)}});
    }
  }
}

}  // namespace ng::cpu
