// The tensor cores' fragments, for `apply_epilogue`: a thread's sums, as offsets in tokens and
// output columns from its first.
#pragma once

namespace ng {

// Tokens are the instruction's first operand. Sums 2i and 2i + 1 are neighbours in the output.
struct TileFragment {
  static constexpr int first_token(int lane) { return lane / 4; }
  static constexpr int first_col(int lane) { return lane % 4 * 2; }
  static constexpr int token(int i) { return i / 2 % 2 * 8; }
  static constexpr int col(int i) { return i / 4 * 8 + i % 2; }
};

// Weights are the first operand.
struct TransposedFragment {
  static constexpr int first_token(int lane) { return TileFragment::first_col(lane); }
  static constexpr int first_col(int lane) { return TileFragment::first_token(lane); }
  static constexpr int token(int i) { return TileFragment::col(i); }
  static constexpr int col(int i) { return TileFragment::token(i); }
};

// The same once each lane has traded half of them with lane ^ 4, which makes neighbours again.
struct StreamFragment {
  static constexpr int first_token(int lane) { return lane % 4 * 2; }
  static constexpr int first_col(int lane) { return lane / 8 * 2 + lane / 4 % 2 * 8; }
  static constexpr int token(int i) { return i / 4 * 8 + i / 2 % 2; }
  static constexpr int col(int i) { return i % 2; }
};

}  // namespace ng
