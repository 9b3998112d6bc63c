#include "core/epilogue.hpp"

#include <gtest/gtest.h>

#include "cuda/common/fragments.hpp"

namespace ng {
namespace {

// Every term is exact, and names its own place.
template <class Fragment, int kCount>
void expect_terms_of_each_place() {
  float present = 0;
  Epilogue epilogue;
  epilogue.bias = epilogue.addend = {&present, NG_FLOAT32};
  float sums[kCount];
  for (int i = 0; i < kCount; ++i) sums[i] = static_cast<float>(i);

  int last_col = -1;
  apply_epilogue<Fragment>(
      epilogue, 0.5F, sums,
      [&](int col) {
        EXPECT_GT(col, last_col);
        EXPECT_TRUE(last_col >= 0 || col == 0);
        last_col = col;
        return static_cast<float>(64 * (col + 1));
      },
      [](int token, int col) { return static_cast<float>(16384 * (token + 1) + 128 * col); });

  for (int i = 0; i < kCount; ++i) {
    const int terms = 64 + 192 * Fragment::col(i) + 16384 * (Fragment::token(i) + 1);
    EXPECT_EQ(sums[i], static_cast<float>(2 * terms + i) / 2) << i;
  }
}

TEST(Epilogue, GivesEachSumOfAFragmentItsOwnTermsAndReadsAColumnOnce) {
  expect_terms_of_each_place<QuadFragment, 1>();
  expect_terms_of_each_place<QuadFragment, 4>();
  expect_terms_of_each_place<QuadFragment, 128>();
  expect_terms_of_each_place<TileFragment, 56>();
  expect_terms_of_each_place<TileFragment, 128>();
  expect_terms_of_each_place<TransposedFragment, 128>();
  expect_terms_of_each_place<StreamFragment, 4>();
  expect_terms_of_each_place<StreamFragment, 16>();
}

TEST(Epilogue, ReadsNoTermOfAnAbsentStep) {
  float sums[] = {-0.0F, 3};
  int reads = 0;
  const auto read = [&](auto... /*place*/) { return static_cast<float>(++reads); };
  apply_epilogue<TileFragment>(Epilogue{}, 1, sums, read, read);
  EXPECT_EQ(reads, 0);
  EXPECT_EQ(float_to_bits(sums[0]), 0x80000000U);
  EXPECT_EQ(sums[1], 3);
}

}  // namespace
}  // namespace ng
