// The unit in which kernels see the tokens of a product.
#pragma once

#include <cstdint>

namespace ng {

// The rows [row, row + count) of x and of the output, which all meet the weights of `group`.
struct alignas(16) TokenTile {
  int32_t group = 0;
  int32_t row = 0;
  int32_t count = 0;
};

// The tiles of a grouped product, in device memory.
struct TokenTileList {
  int32_t* size = nullptr;
  TokenTile* tiles = nullptr;
  uint32_t* drawn = nullptr;  // For a kernel that deals out its work, which leaves it at 0 again.
  // It was complete before the previous kernel started, so it may be read before the wait for that.
  bool is_settled = false;

  // By whoever has written the tiles.
  constexpr void close(int count) const {
    *size = count;
    *drawn = 0;
  }
};

}  // namespace ng
