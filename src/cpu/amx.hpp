// The matrix instructions of the AMX level, on a block of 32 x 32 sums that stays in their tiles.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/vectors.hpp"

#ifdef NG_AMX

namespace ng::cpu::amx {

inline constexpr int kSide = 32;   // Of a block.
inline constexpr int kDepth = 32;  // Of one step along K.

// A row of a tile: 16 pairs of BF16 values.
using Pairs [[gnu::vector_size(64)]] = uint32_t;

// Two tiles. Of tokens, line i is token i. Of weights, line 16 h + p has pair p of the 16 columns
// in half h.
using Step = Pairs[kSide];

// GCC does not know that the instructions touch memory.
NG_INLINE void order_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// Others may have shaped the thread's tiles differently, so each piece of work starts with this.
[[gnu::target(NG_AMX)]] inline void acquire_tiles() {
  struct Shapes {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  alignas(64) static constexpr Shapes kWhole{
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&kWhole);
}

// Tiles in use add 8 KiB to each switch of threads, and keep the core from its deepest sleep.
[[gnu::target(NG_AMX)]] inline void release_tiles() { _tile_release(); }

// Subnormal values and sums count as zero, and rounding is always to nearest.
[[gnu::target(NG_AMX)]] inline void accumulate(const Step& tokens, const Step& weights) {
  order_memory();
  _tile_loadd(4, &tokens[0], sizeof(Pairs));
  _tile_loadd(6, &weights[0], sizeof(Pairs));
  _tile_dpbf16ps(0, 4, 6);
  _tile_loadd(7, &weights[16], sizeof(Pairs));
  _tile_dpbf16ps(1, 4, 7);
  _tile_loadd(5, &tokens[16], sizeof(Pairs));
  _tile_dpbf16ps(2, 5, 6);
  _tile_dpbf16ps(3, 5, 7);
  order_memory();
}

// Leaves zeros in the tiles, as `acquire_tiles` does.
[[gnu::target(NG_AMX)]] inline void take_sums(float (&sums)[kSide][kSide]) {
  order_memory();
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  _tile_zero(0);
  _tile_stored(1, &sums[0][16], sizeof sums[0]);
  _tile_zero(1);
  _tile_stored(2, &sums[16][0], sizeof sums[0]);
  _tile_zero(2);
  _tile_stored(3, &sums[16][16], sizeof sums[0]);
  _tile_zero(3);
  order_memory();
}

}  // namespace ng::cpu::amx

#endif  // NG_AMX
