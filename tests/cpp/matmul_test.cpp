// ng_matmul: every pair of formats in every grouping, its refusals, and its short forms.
#include <algorithm>
#include <functional>
#include <utility>

#include "matmul_support.hpp"

namespace ng::testing {
namespace {

using Args = ng_matmul_args;

struct Pair {
  Kind x;
  Kind w;
};

constexpr std::array kPairs{
    Pair{kBf16, kBf16},       Pair{kF16, kF16},      Pair{kRow, kRow},
    Pair{kGroup, kGroup},     Pair{kGroup, kBlock},  Pair{kGroup32, kGroup32},
    Pair{kGroup32, kBlock32}, Pair{kBf16, kFp4},     Pair{kF16, kFp4Linear},
    Pair{kFp4, kFp4Small},    Pair{kFp4Small, kFp4}, Pair{kFp4Linear, kFp4Linear},
    Pair{kBf16, kMxfp4},      Pair{kGroup, kMxfp4},  Pair{kGroup32, kMxfp4Linear},
    Pair{kF16, kInt4}};

enum class Rows : uint8_t { kDense, kBatch, kSharedWeights, kCounts, kOffsets, kGaps, kIndices };
constexpr std::array kEveryGrouping{Rows::kDense,  Rows::kBatch,   Rows::kSharedWeights,
                                    Rows::kCounts, Rows::kOffsets, Rows::kGaps,
                                    Rows::kIndices};

constexpr int kGroups = 3;
constexpr int kM = 21;
constexpr int kN = 136;
constexpr int kK = 160;
constexpr float kUnwritten = -7;
constexpr float kAlpha = 0.5F;

// In place of a row's group.
constexpr int kKept = -1;
constexpr int kZeroed = -2;

class Call {
 public:
  Call(const Pair& pair, Rows rows)
      : rows_(rows),
        stack_(rows == Rows::kBatch || rows == Rows::kSharedWeights || rows == Rows::kCounts
                   ? kGroups
                   : kNoStack),
        x_(pair.x, stack_, kM, kK, 1),
        w_(pair.w, rows == Rows::kDense || rows == Rows::kSharedWeights ? kNoStack : kGroups, kN,
           kK, 2),
        out(size_t{kM} * kN * std::max(stack_, 1), kUnwritten) {
    args.size = sizeof(args);
    args.x = x_.operand();
    args.w = w_.operand();
    args.out = matrices(out.data(), NG_FLOAT32, stack_, kM, kN);
    if (rows == Rows::kCounts) args.counts = view(kCounts.data(), NG_INT32, {kGroups});
    if (rows == Rows::kIndices) args.indices = view(kIndices.data(), NG_INT64, {kM});
    if (rows == Rows::kOffsets || rows == Rows::kGaps) {
      args.offsets = view(kEnds.data(), NG_INT32, {kGroups});
    }
    if (rows == Rows::kGaps) args.alignment = 4, args.zero_gaps = 1;
  }

  // The addend is what the output holds.
  void add_epilogue() {
    for (int i = 0; i < kGroups * kN; ++i) bias_.push_back(static_cast<float>(i % 11));
    args.bias = rows_ == Rows::kDense ? view(bias_.data(), NG_FLOAT32, {kN})
                                      : view(bias_.data(), NG_FLOAT32, {kGroups, kN});
    args.addend = args.out;
    args.alpha = &kAlpha;
  }

  std::vector<float> expected() const {
    std::vector<float> result;
    for (int at = 0; std::cmp_less(at, out.size()); ++at) {
      const int row = at / kN % kM;
      const int col = at % kN;
      const int group = group_of(at / kN / kM, row);
      double sum = group == kKept ? kUnwritten : 0;
      for (int k = 0; group >= 0 && k < kK; ++k) sum += x_.at(group, row, k) * w_.at(group, col, k);
      if (group >= 0 && !bias_.empty()) sum = kAlpha * sum + bias_[group * kN + col] + kUnwritten;
      result.push_back(static_cast<float>(sum));
    }
    return result;
  }

 private:
  static constexpr std::array<int32_t, kGroups> kCounts{5, 0, 99};
  static constexpr std::array<int32_t, kGroups> kEnds{3, 3, 19};
  static constexpr std::array<int64_t, kM> kIndices{2, 2, 0, -1, 1, 1, 1, 3, 0, 2, 2, 2, 1};

  int group_of(int matrix, int row) const {
    if (rows_ == Rows::kCounts) return row < kCounts[matrix] ? matrix : kKept;
    if (rows_ == Rows::kIndices) {
      return kIndices[row] < 0 || kIndices[row] >= kGroups ? kZeroed
                                                           : static_cast<int>(kIndices[row]);
    }
    if (rows_ != Rows::kOffsets && rows_ != Rows::kGaps) return matrix;
    if (rows_ == Rows::kGaps && (row == 3 || row == 19)) return kZeroed;
    if (row >= 19) return kKept;
    return row < 3 ? 0 : 2;
  }

  Rows rows_;
  int stack_;
  Stored x_;
  Stored w_;
  std::vector<float> bias_;

 public:
  std::vector<float> out;
  Args args{};
};

void for_each_call(const std::function<void(Call&, Rows)>& use) {
  for (const Pair& pair : kPairs) {
    for (const Rows rows : kEveryGrouping) {
      SCOPED_TRACE(::testing::Message() << pair.x.name << " by " << pair.w.name << ", grouping "
                                        << static_cast<int>(rows));
      Call call(pair, rows);
      use(call, rows);
    }
  }
}

void expect_exact_on_every_kernel(Call& call) {
  const std::vector<float> expected = call.expected();
  const std::vector<std::string> labels = candidates_of(call.args).labels;
  ASSERT_GE(labels.size(), 3U);
  for (const std::string& label : labels) {
    std::ranges::fill(call.out, kUnwritten);
    run_with_scratch(call.args, label.c_str());
    const auto wrong = std::ranges::mismatch(call.out, expected).in1 - call.out.begin();
    ASSERT_EQ(wrong, std::ssize(expected)) << label << " at " << wrong / kN << ", " << wrong % kN;
  }
}

TEST(Matmul, EveryFormatInEveryGroupingIsExactOnEveryKernel) {
  for_each_call([](Call& call, Rows /*rows*/) {
    expect_exact_on_every_kernel(call);
    call.add_epilogue();
    expect_exact_on_every_kernel(call);
  });
}

TEST(Matmul, OneRowScaleMayServeAMatrixOrTheWholeStack) {
  const std::array<float, kGroups> scales{0.5F, 4, 2};
  Call call({kRow, kRow}, Rows::kBatch);
  for (const int count : {1, kGroups}) {
    std::vector<float> repeated;
    for (int i = 0; i < kGroups * kN; ++i) repeated.push_back(scales[i / kN % count]);
    call.args.w.scale = view(repeated.data(), NG_FLOAT32, {kGroups, kN, 1});
    run_with_scratch(call.args);
    const std::vector<float> expected = call.out;
    std::ranges::fill(call.out, kUnwritten);
    call.args.w.scale = view(scales.data(), NG_FLOAT32, {count, 1, 1});
    run_with_scratch(call.args);
    EXPECT_EQ(call.out, expected);
  }
}

// The short form's result, and then that of the call itself.
template <class Short>
void expect_same(Call& call, Short form) {
  form.x = call.args.x.codes;
  form.w = call.args.w.codes;
  form.out = call.args.out;
  if constexpr (requires { form.x_scale; }) {
    form.x_scale = call.args.x.scale;
    form.w_scale = call.args.w.scale;
  }
  run_with_scratch(form);
  const std::vector<float> expected = call.out;
  std::ranges::fill(call.out, kUnwritten);
  run_with_scratch(call.args);
  EXPECT_EQ(call.out, expected);
  for (const char* model : {"h100", "a100"}) {
    EXPECT_EQ(candidates_of(call.args, model).labels, candidates_of(form, model).labels) << model;
  }
}

TEST(Matmul, GivesTheBitsAndPlansOfItsShortForms) {
  Call plain({kBf16, kBf16}, Rows::kDense);
  expect_same(plain, ng_gemm_args{});
  Call scaled({kRow, kRow}, Rows::kDense);
  expect_same(scaled, ng_fp8_scaled_gemm_args{});
  for (const Kind& w : {kGroup, kBlock}) {
    Call block({kGroup, w}, Rows::kDense);
    expect_same(block, ng_fp8_block_gemm_args{});
    Call grouped({kGroup, w}, Rows::kOffsets);
    ng_fp8_grouped_gemm_args form{};
    form.offsets = grouped.args.offsets;
    expect_same(grouped, form);
  }

  // Global scales that are no powers of two show the order of the roundings.
  const std::array<float, kGroups> x_globals{3.7F, 448.1F, 0.3F};
  const float w_global = 1234.5F;
  std::array<float, kGroups> alphas{};
  for (int i = 0; i < kGroups; ++i) alphas[i] = 1 / (x_globals[i] * w_global);
  Call fp4({kFp4, kFp4}, Rows::kBatch);
  fp4.args.x.global_scale = view(x_globals.data(), NG_FLOAT32, {kGroups});
  fp4.args.w.global_scale = view(&w_global, NG_FLOAT32, {});
  ng_nvfp4_gemm_args form{};
  form.device_alpha = view(alphas.data(), NG_FLOAT32, {kGroups});
  expect_same(fp4, form);
}

struct Refusal {
  Pair pair;
  Rows rows;
  const char* message;
  void (*spoil)(Args&);
  ng_status status = NG_INVALID_ARGUMENT;
};

TEST(Matmul, RefusalsNameTheArgumentAndWriteNothing) {
  static const std::array<float, kM> floats{};
  static const ng_tensor one = view(floats.data(), NG_FLOAT32, {1});
  const auto keep = [](Args& /*args*/) {};
  const std::vector<Refusal> refusals{
      {{kBf16, kBlock},
       Rows::kDense,
       "x is BF16; with FP8 128x128 weights it should be FP8 1x128",
       keep,
       NG_UNSUPPORTED},
      {{kF16, kBf16}, Rows::kDense, "x is FP16; with BF16 weights", keep, NG_UNSUPPORTED},
      {{kRow, kFp4}, Rows::kOffsets, "it should be BF16 or FP16 or NVFP4", keep, NG_UNSUPPORTED},
      {{kRow, kRow},
       Rows::kDense,
       "device_alpha is given",
       [](Args& a) { a.device_alpha = one; },
       NG_UNSUPPORTED},
      {{kRow, kRow}, Rows::kDense, "w.format is 99", [](Args& a) { a.w.format = 99; }},
      {{kRow, kRow}, Rows::kDense, "x.format is 257", [](Args& a) { a.x.format = 257; }},
      {{kFp4, kFp4},
       Rows::kDense,
       "w.codes has dtype uint8; it should be float16 or bfloat16",
       [](Args& a) { a.w.format = 0; }},
      {{kBf16, kBf16}, Rows::kDense, "x.scale is given", [](Args& a) { a.x.scale = one; }},
      {{kRow, kRow},
       Rows::kDense,
       "w.global_scale is given",
       [](Args& a) { a.w.global_scale = one; }},
      {{kGroup, kGroup},
       Rows::kDense,
       "w.scale has shape [136, 2]; it should be [2, 2]",
       [](Args& a) { a.w.format = NG_FORMAT_FP8_128X128; }},
      {{kRow, kRow},
       Rows::kBatch,
       "w.scale has shape [3]; it should be [3, 136, 1]",
       [](Args& a) { a.w.scale = view(floats.data(), NG_FLOAT32, {kGroups}); }},
      {{kBf16, kFp4},
       Rows::kOffsets,
       "in the 8x4 layout",
       [](Args& a) { a.w.scale_layout = NG_SCALES_8X4; }},
      {{kBf16, kFp4}, Rows::kOffsets, "w.scale_layout is 3", [](Args& a) { a.w.scale_layout = 3; }},
      {{kBf16, kFp4},
       Rows::kOffsets,
       "w.global_scale has shape [2]; it should be [3]",
       [](Args& a) { a.w.global_scale.shape[0] = 2; }},
      {{kFp4, kFp4},
       Rows::kIndices,
       "x.global_scale has shape [3]",
       [](Args& a) { a.x.global_scale = a.w.global_scale; }},
      {{kBf16, kFp4},
       Rows::kDense,
       "w.codes has K = 160 elements in a row; it should have 159",
       [](Args& a) { a.x.codes.shape[1] = 159; }},
      {{kGroup, kBlock},
       Rows::kDense,
       "x.k_offset is 64; it should be 0",
       [](Args& a) { a.x.k_offset = 64; }},
      {{kBf16, kFp4},
       Rows::kDense,
       "w.row_offset is 64; it should be 0",
       [](Args& a) { a.w.row_offset = 64; }},
      {{kBf16, kBf16},
       Rows::kOffsets,
       "w.codes has 3 dimensions; it should have 2",
       [](Args& a) { a.offsets = {}; }},
      {{kBf16, kBf16},
       Rows::kOffsets,
       "it should be at most one",
       [](Args& a) { a.counts = a.offsets; }},
      {{kBf16, kBf16},
       Rows::kBatch,
       "w.codes has shape [2, 136, 160]",
       [](Args& a) { a.w.codes.shape[0] = 2; }},
      {{kBf16, kBf16},
       Rows::kCounts,
       "bias has shape [1, 1]; it should be [3, 136]",
       [](Args& a) {
         a.bias = view(floats.data(), NG_FLOAT32, {1, 1});
       }},
      {{kBf16, kFp4},
       Rows::kDense,
       "out overlaps w.global_scale",
       [](Args& a) { a.w.global_scale.data = a.out.data; }},
  };
  for (const auto& [pair, rows, message, spoil, status] : refusals) {
    Call call(pair, rows);
    spoil(call.args);
    EXPECT_TRUE(fails_with(ng_matmul(&call.args, nullptr), message, status));
    EXPECT_EQ(call.out, std::vector<float>(call.out.size(), kUnwritten)) << message;
  }
}

TEST(Matmul, EveryGpuHasAGeneralKernelAndForMostCallsATunedOne) {
  for_each_call([](Call& call, Rows /*rows*/) {
    for (const bool epilogue : {false, true}) {
      if (epilogue) call.add_epilogue();
      for (const char* model : {"a100", "l40s", "h100"}) {
        const std::vector<std::string> labels = candidates_of(call.args, model).labels;
        ASSERT_FALSE(labels.empty()) << model;
        EXPECT_EQ(labels.back(), "portable_mma") << model;
        // Rows of five or ten linear scales are not whole words, which every other kernel needs.
        const bool odd = call.args.w.scale_layout == NG_SCALES_LINEAR;
        const bool small_blocks = call.args.x.format == NG_FORMAT_FP8_1X32;
        EXPECT_EQ(labels.size() == 1, odd || (small_blocks && std::string_view(model) != "h100"))
            << model;
      }
    }
  });
}

TEST(Matmul, AKernelIsOfferedOnlyWhatItDeclares) {
  const auto refusal = [](const Call& call, const char* model, const std::string& kernel) {
    for (const std::string& entry : candidates_of(call.args, model).refusals) {
      if (entry.starts_with(kernel)) return entry;
    }
    return std::string();
  };
  EXPECT_TRUE(contains(refusal(Call({kBf16, kBf16}, Rows::kCounts), "h100", "sm90_skinny_bf16"),
                       "it does not take this grouping"));
  EXPECT_TRUE(contains(refusal(Call({kGroup, kBlock}, Rows::kDense), "h100", "sm90_ragged"),
                       "it is for groups"));
  EXPECT_TRUE(contains(refusal(Call({kGroup, kGroup}, Rows::kOffsets), "h100", "sm90_ragged"),
                       "weights of another format"));
  EXPECT_TRUE(contains(refusal(Call({kBf16, kFp4}, Rows::kDense), "h100", "sm90_nvfp4_tile_fp16"),
                       "activations of another format"));
  Call added({kBf16, kBf16}, Rows::kDense);
  added.args.addend = added.args.out;
  EXPECT_TRUE(contains(refusal(added, "h100", "sm90_skinny_bf16"), "it takes no addend"));

  Call ragged({kFp4, kFp4}, Rows::kOffsets);
  ng_device_info device = narrowgemm::describe_model("rtx5090");
  device.nvfp4_checked = 1;
  EXPECT_TRUE(contains(narrowgemm::plan(ragged.args, {}, &device).label, "portable_sm80"));
  EXPECT_TRUE(contains(narrowgemm::plan(Call({kFp4, kFp4}, Rows::kBatch).args, {}, &device).label,
                       "sm120"));
}

}  // namespace
}  // namespace ng::testing
