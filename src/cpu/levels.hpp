// The instruction levels of the CPU kernels, and the choice among them at run time.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "core/kernel.hpp"

// What each level may use, as GCC's and Clang's `target` attribute spells it.
#define NG_AVX2 "avx2,fma,f16c"
#define NG_AVX512 NG_AVX2 ",avx512f,avx512bw,avx512dq,avx512vl"
#define NG_AVX512_BF16 NG_AVX512 ",avx512bf16"

// Only Linux is asked for the tiles, and older compilers lack the intrinsics.
#if defined(__x86_64__) && defined(__linux__) && \
    (__has_include(<amxbf16intrin.h>) || __has_include(<amxintrin.h>))
#define NG_AMX NG_AVX512_BF16 ",amx-tile,amx-bf16"
#endif

// Code is compiled for a level by being inlined into `with_level`, which Clang must be told.
#define NG_INLINE [[gnu::always_inline]] inline
#define NG_INLINE_LAMBDA __attribute__((always_inline))

namespace ng::cpu {

// Each includes those before it. The numbers appear in labels, as in "cpu_threaded:level=1".
enum class Level : uint8_t { kPlain = 0, kAvx2 = 1, kAvx512 = 2, kAvx512Bf16 = 3, kAmx = 4 };

// The name of a vectorised kernel's first parameter.
inline constexpr const char* kLevelParameter = "level";

// The first question about AMX asks the system to let the process use it, which may be refused.
bool processor_has(Level level);

// Adds a configuration for each level up to `highest` that the processor has, the default first.
void add_levels(std::vector<Config>& configs, Level highest = Level::kAvx512);

// The `configure` of a kernel that takes every problem and has no parameter but its level.
template <class Problem>
const char* configure_levels(const Problem& /*problem*/, const Target& /*target*/,
                             std::vector<Config>& configs) {
  add_levels(configs);
  return nullptr;
}

inline Level level_of(const Config& config) { return static_cast<Level>(config.values[0]); }

// The number of FP32 values in one of a level's vectors.
template <int kCount>
using Lanes = std::integral_constant<int, kCount>;

namespace targets {

#ifdef __x86_64__
template <class Body>
[[gnu::target(NG_AVX2), gnu::flatten]] void run_avx2(const Body& body) {
  body(Lanes<8>{});
}

template <class Body>
[[gnu::target(NG_AVX512), gnu::flatten]] void run_avx512(const Body& body) {
  body(Lanes<16>{});
}
#endif

template <class Body>
[[gnu::flatten]] void run_plain(const Body& body) {
  body(Lanes<4>{});
}

}  // namespace targets

// Calls `body(Lanes<n>{})`, compiled for `level` together with all that can be inlined into it.
// The processor must have the level. It belongs inside `parallel_for`, which cannot be inlined.
template <class Body>
void with_level([[maybe_unused]] Level level, const Body& body) {
#ifdef __x86_64__
  if (level >= Level::kAvx512) return targets::run_avx512(body);
  if (level == Level::kAvx2) return targets::run_avx2(body);
#endif
  targets::run_plain(body);
}

}  // namespace ng::cpu
