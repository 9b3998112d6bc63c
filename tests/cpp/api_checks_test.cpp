// Bad arguments, and the unusual good ones that must not be taken for them.
#include <algorithm>
#include <functional>
#include <random>
#include <set>

#include "api_support.hpp"
#include "core/gemm_problem.hpp"
#include "core/tensor_checks.hpp"

namespace ng::testing {
namespace {

using Args = ng_fp8_block_gemm_args;

TEST(GemmChecks, NameTheFaultAndWriteNothing) {
  static float spare[4 * 200];
  const std::vector<std::pair<const char*, void (*)(Args&)>> faults{
      {"x has dtype bfloat16; it should be float8_e4m3fn",
       [](Args& a) { a.x.dtype = NG_BFLOAT16; }},
      {"w has dtype 99 (unknown)", [](Args& a) { a.w.dtype = 99; }},
      {"w has dtype -1 (unknown)", [](Args& a) { a.w.dtype = -1; }},
      {"x_scale is absent; it should be float32 or int32", [](Args& a) { a.x_scale = {}; }},
      {"out has dtype int32", [](Args& a) { a.out.dtype = NG_INT32; }},
      {"x has 3 dimensions; it should have 2", [](Args& a) { a.x.ndim = 3; }},
      {"w has 77 dimensions", [](Args& a) { a.w.ndim = 77; }},
      {"x has shape [-4, 256]", [](Args& a) { a.x.shape[0] = -4; }},
      {"each extent should be from 0 to", [](Args& a) { a.x.shape[0] = kMaxExtent + 1; }},
      {"w has strides [-256, 1]; none should be negative", [](Args& a) { a.w.strides[0] = -256; }},
      {"at most 2^56", [](Args& a) { a.w.strides[0] = INT64_MAX; }},
      {"at most 2^56",
       [](Args& a) {
         a.x = view(a.x.data, NG_FLOAT8_E4M3, {1 << 30, 1 << 30}, {0, 0});
       }},
      {"w has shape [200, 128]; it should be [200, 256]", [](Args& a) { a.w.shape[1] = 128; }},
      {"x_scale has shape [4, 1]; it should be [4, 2]", [](Args& a) { a.x_scale.shape[1] = 1; }},
      {"x_scale has shape [4, 2]; it should be [4, 1]",
       [](Args& a) { a.x_scale.dtype = NG_INT32; }},
      {"w_scale has shape [3, 2]", [](Args& a) { a.w_scale.shape[0] = 3; }},
      {"be [3, 2], which is a scale for each 128 x 128 block of w at offset (64, 0)",
       [](Args& a) { a.n_offset = 64; }},
      {"be [2, 3], which is a scale for each 128 x 128 block of w at offset (0, 64)",
       [](Args& a) { a.k_offset = 64; }},
      {"n_offset is 32; it should be 0 or 64", [](Args& a) { a.n_offset = 32; }},
      {"k_offset is 128", [](Args& a) { a.k_offset = 128; }},
      {"out has shape [4, 199]; it should be [4, 200]", [](Args& a) { a.out.shape[1] = 199; }},
      {"bias has shape [4]; it should be [200]",
       [](Args& a) { a.bias = view(spare, NG_FLOAT32, {4}); }},
      {"addend has shape [1, 200]",
       [](Args& a) {
         a.addend = view(spare, NG_FLOAT32, {1, 200});
       }},
      {"w is on cuda:1; it should be on the same device as x, cpu",
       [](Args& a) { a.w.device = 1; }},
      {"out is on cuda:0", [](Args& a) { a.out.device = 0; }},
      {"x has device -2", [](Args& a) { a.x.device = -2; }},
      {"w_scale has null data", [](Args& a) { a.w_scale.data = nullptr; }},
      {"aligned to its 4-byte elements",
       [](Args& a) { a.x_scale.data = reinterpret_cast<char*>(spare) + 2; }},
      {"out overlaps itself", [](Args& a) { a.out.strides[0] = 0; }},
      {"out overlaps itself", [](Args& a) { a.out.strides[0] = 199; }},
      {"out overlaps x in memory", [](Args& a) { a.x.data = a.out.data; }},
      {"out overlaps bias", [](Args& a) { a.bias = view(a.out.data, NG_FLOAT32, {200}); }},
      {"out overlaps addend",
       [](Args& a) {
         a.addend = view(a.out.data, NG_FLOAT32, {4, 200}, {1, 4});
       }},
      {"out overlaps addend",
       [](Args& a) {
         a.addend = view(a.out.data, NG_BFLOAT16, {4, 200});
       }},
  };
  for (const auto& [message, spoil] : faults) {
    OnesGemm gemm(4, 200, 256);
    spoil(gemm.args);
    EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, nullptr), message));
    EXPECT_TRUE(gemm.out_is(OnesGemm::kUnwritten)) << message;
  }
}

TEST(GemmChecks, TheAddendMayBeTheOutput) {
  OnesGemm gemm(1, 5, 128);
  gemm.args.addend = gemm.args.out;
  gemm.args.addend.strides[0] = 77;  // Meaningless for one row.
  narrowgemm::run(gemm.args);
  EXPECT_TRUE(gemm.out_is(48 + OnesGemm::kUnwritten));
}

TEST(GemmChecks, ColumnSlicesOfOneBufferAreApart) {
  OnesGemm gemm(2, 2, 128);
  std::vector<float> buffer{0, 0, 1, 2, 0, 0, 3, 4};
  gemm.args.out = view(buffer.data(), NG_FLOAT32, {2, 2}, {4, 1});
  gemm.args.addend = view(&buffer[2], NG_FLOAT32, {2, 2}, {4, 1});
  narrowgemm::run(gemm.args);
  EXPECT_EQ(buffer, (std::vector<float>{49, 50, 1, 2, 51, 52, 3, 4}));
  gemm.args.addend.data = &buffer[1];
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, nullptr), "out overlaps addend"));
}

TEST(GemmChecks, WeightScalesPerRowAreKnownByTheirShape) {
  OnesGemm gemm(1, 3, 128);
  gemm.w_scale[1] = 1;
  gemm.w_scale[2] = 2;
  gemm.args.w_scale.shape[0] = 3;
  narrowgemm::run(gemm.args);
  EXPECT_EQ(gemm.out, (std::vector<float>{48, 96, 192}));
}

TEST(GemmChecks, NoRowsOrColumnsIsNothingToDo) {
  for (const Args& args :
       {OnesGemm(0, 0, 0).args, gemm_args(0, 0, 128), gemm_args(0, 8, 0), gemm_args(8, 0, 0)}) {
    EXPECT_EQ(ng_fp8_block_gemm(&args, nullptr), NG_OK) << ng_last_error();
    EXPECT_STREQ(narrowgemm::plan(args).label, "");
  }
}

TEST(GemmChecks, NoKLeavesTheEpilogue) {
  OnesGemm gemm(2, 2, 0);
  const std::vector<float> bias{1, 2};
  gemm.args.bias = view(bias.data(), NG_FLOAT32, {2});
  narrowgemm::run(gemm.args);
  EXPECT_EQ(gemm.out, (std::vector<float>{1, 2, 1, 2}));
}

std::multiset<const char*> bytes_of(const ng_tensor& t) {
  const int size = element_bytes(static_cast<ng_dtype>(t.dtype));
  std::multiset<const char*> bytes;
  for (int64_t i = 0; i < t.shape[0] * t.shape[1] * size; ++i) {
    const int64_t element = i / size;
    const int64_t offset =
        element / t.shape[1] * t.strides[0] + element % t.shape[1] * t.strides[1];
    bytes.insert(static_cast<const char*>(t.data) + offset * size + i % size);
  }
  return bytes;
}

TEST(TensorChecks, OverlapAgreesWithListingEveryByte) {
  alignas(4) static char buffer[1024];
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  const auto draw = [&] {
    const ng_dtype dtype = std::array{NG_UINT8, NG_FLOAT16, NG_FLOAT32}[below(3)];
    return view(buffer + below(12) * element_bytes(dtype), dtype, {below(5), below(5)},
                {below(13), below(4)});
  };
  int interleaved = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const ng_tensor out = draw();
    const ng_tensor in = draw();
    const auto written = bytes_of(out);
    const auto read = bytes_of(in);
    const bool repeats = std::adjacent_find(written.begin(), written.end()) != written.end();
    const bool shared =
        std::any_of(read.begin(), read.end(), [&](auto b) { return written.count(b); });
    const Status status = check_memory({{"out", out}}, {{"in", in}}, false);
    ASSERT_EQ(repeats, status.message.starts_with("out overlaps itself")) << trial;
    ASSERT_FALSE(shared && status.ok()) << trial;
    const bool ranges_meet = !written.empty() && !read.empty() &&
                             *written.begin() <= *read.rbegin() &&
                             *read.begin() <= *written.rbegin();
    ASSERT_TRUE(status.ok() || repeats || ranges_meet) << trial;
    interleaved += ranges_meet && status.ok() ? 1 : 0;
  }
  EXPECT_GT(interleaved, 100);
}

TEST(TensorChecks, DimensionsOfOneGetFriendlyStrides) {
  const Matrix row = as_matrix(view(nullptr, NG_FLOAT8_E4M3, {1, 40}, {41, 1}));
  EXPECT_EQ(row.row_stride, 48);
  const Matrix column = as_matrix(view(nullptr, NG_FLOAT32, {5, 1}, {3, 7}));
  EXPECT_EQ(column.row_stride, 3);
  EXPECT_EQ(column.col_stride, 1);
  const Matrix vector = as_matrix(view(nullptr, NG_FLOAT32, {5}, {2}));
  EXPECT_EQ(vector.row_stride, 0);
  EXPECT_EQ(vector.col_stride, 2);
}

}  // namespace
}  // namespace ng::testing
