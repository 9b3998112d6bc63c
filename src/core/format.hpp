// What the formats of a GEMM's operands are. Checks, plan keys and the reference read these rows.
#pragma once

#include <array>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "narrowgemm/matmul.h"

namespace ng {

// The K extent of an FP8 scale block, and the N extent of a weight's.
inline constexpr int kScaleBlock = 128;
// Likewise in the micro-scaled formats.
inline constexpr int kSmallBlock = 32;

enum class Element : uint8_t { kBf16, kF16, kE4m3, kE2m1, kUint4 };

enum class ScaleType : uint8_t {
  kNone,
  kFloat32,
  kFloat32OrUe8m0,  // The latter as INT32 words of four along K, or per 32 also as bytes.
  kUe4m3,           // This and the rest are in a ScaleLayout.
  kUe8m0,
  kHalf,  // BFLOAT16 or FLOAT16, for each Operand::group_size. There may be zero points too.
};

NG_HOST_DEVICE constexpr int bits_of(Element element) {
  if (element == Element::kE2m1 || element == Element::kUint4) return 4;
  return element == Element::kE4m3 ? 8 : 16;
}

inline constexpr int16_t kWholeRow = -1;

struct Format {
  uint8_t id = NG_FORMAT_16BIT;
  Element element = Element::kBf16;
  ScaleType scale_type = ScaleType::kNone;
  uint8_t scale_rows = 1;  // The elements that share a scale: a row, or a square,
  int16_t scale_cols = 0;  // and this much of K, at the least.
  bool has_global_scale = false;

  NG_HOST_DEVICE constexpr int bits() const { return bits_of(element); }
  // Two codes to a byte, with even k in the low nibble.
  NG_HOST_DEVICE constexpr bool packed() const { return bits() == 4; }
  // The dtype of the stored codes, and how many of those a row of `k` elements has.
  NG_HOST_DEVICE constexpr ng_dtype dtype() const {
    if (packed()) return NG_UINT8;
    if (element == Element::kE4m3) return NG_FLOAT8_E4M3;
    return element == Element::kBf16 ? NG_BFLOAT16 : NG_FLOAT16;
  }
  NG_HOST_DEVICE constexpr int64_t stored_cols(int64_t k) const { return packed() ? k / 2 : k; }

  // What a scale multiplies: the finished sum, the sum of a span of K, or each element (exactly, in
  // FP32).
  NG_HOST_DEVICE constexpr bool scales_sum() const { return scale_cols == kWholeRow; }
  NG_HOST_DEVICE constexpr bool scales_spans() const {
    return scale_type == ScaleType::kFloat32OrUe8m0;
  }
  NG_HOST_DEVICE constexpr bool scales_elements() const { return packed(); }
  NG_HOST_DEVICE constexpr bool has_small_blocks() const {
    return scales_spans() && scale_cols == kSmallBlock;
  }

  constexpr bool operator==(const Format& other) const {
    return id == other.id && element == other.element;
  }
};

namespace formats {

// clang-format off
inline constexpr Format
  kBf16      {NG_FORMAT_16BIT,       Element::kBf16},
  kF16       {NG_FORMAT_16BIT,       Element::kF16},
  kFp8Row    {NG_FORMAT_FP8_ROW,     Element::kE4m3, ScaleType::kFloat32,        1,   kWholeRow},
  kFp8Group  {NG_FORMAT_FP8_1X128,   Element::kE4m3, ScaleType::kFloat32OrUe8m0, 1,   128},
  kFp8Block  {NG_FORMAT_FP8_128X128, Element::kE4m3, ScaleType::kFloat32OrUe8m0, 128, 128},
  kNvfp4     {NG_FORMAT_NVFP4,       Element::kE2m1, ScaleType::kUe4m3,          1,   16, true},
  kFp8Group32{NG_FORMAT_FP8_1X32,    Element::kE4m3, ScaleType::kFloat32OrUe8m0, 1,   32},
  kFp8Block32{NG_FORMAT_FP8_32X32,   Element::kE4m3, ScaleType::kFloat32OrUe8m0, 32,  32},
  kMxfp4     {NG_FORMAT_MXFP4,       Element::kE2m1, ScaleType::kUe8m0,          1,   32},
  kInt4      {NG_FORMAT_INT4,        Element::kUint4, ScaleType::kHalf,          1,   32};
// clang-format on

}  // namespace formats

// Kernels take a Format as a template argument, which cannot hold its name.
struct NamedFormat {
  Format format;
  const char* name;
};

inline constexpr std::array kFormats{
    NamedFormat{formats::kBf16, "BF16"},
    NamedFormat{formats::kF16, "FP16"},
    NamedFormat{formats::kFp8Row, "FP8 by row"},
    NamedFormat{formats::kFp8Group, "FP8 1x128"},
    NamedFormat{formats::kFp8Block, "FP8 128x128"},
    NamedFormat{formats::kNvfp4, "NVFP4"},
    NamedFormat{formats::kFp8Group32, "FP8 1x32"},
    NamedFormat{formats::kFp8Block32, "FP8 32x32"},
    NamedFormat{formats::kMxfp4, "MXFP4"},
    NamedFormat{formats::kInt4, "INT4"},
};

constexpr const char* format_name(const Format& wanted) {
  for (const auto& [format, name] : kFormats) {
    if (format == wanted) return name;
  }
  return "";
}

// The operations under which GEMM kernels are listed and forced.
inline constexpr const char* kPlainGemm = "gemm";
inline constexpr const char* kScaledGemm = "fp8_scaled_gemm";
inline constexpr const char* kBlockGemm = "fp8_block_gemm";
inline constexpr const char* kNvfp4Gemm = "nvfp4_gemm";
inline constexpr const char* kW4Gemm = "w4_gemm";
inline constexpr const char* kEveryGemm = "fp8_block_gemm fp8_scaled_gemm gemm nvfp4_gemm w4_gemm";

// Formats that can be multiplied.
struct Pairing {
  Format w;
  Format x;
  const char* operation;
};

// The expert layer gives weights the first x that is listed for them, unless one is its own.
inline constexpr std::array kPairings{
    Pairing{formats::kBf16, formats::kBf16, kPlainGemm},
    Pairing{formats::kF16, formats::kF16, kPlainGemm},
    Pairing{formats::kFp8Row, formats::kFp8Row, kScaledGemm},
    Pairing{formats::kFp8Group, formats::kFp8Group, kBlockGemm},
    Pairing{formats::kFp8Block, formats::kFp8Group, kBlockGemm},
    Pairing{formats::kFp8Group32, formats::kFp8Group32, kBlockGemm},
    Pairing{formats::kFp8Block32, formats::kFp8Group32, kBlockGemm},
    Pairing{formats::kNvfp4, formats::kBf16, kNvfp4Gemm},
    Pairing{formats::kNvfp4, formats::kF16, kNvfp4Gemm},
    Pairing{formats::kNvfp4, formats::kNvfp4, kNvfp4Gemm},
    Pairing{formats::kMxfp4, formats::kBf16, kW4Gemm},
    Pairing{formats::kMxfp4, formats::kF16, kW4Gemm},
    Pairing{formats::kMxfp4, formats::kFp8Group, kW4Gemm},
    Pairing{formats::kMxfp4, formats::kFp8Group32, kW4Gemm},
    Pairing{formats::kInt4, formats::kBf16, kW4Gemm},
    Pairing{formats::kInt4, formats::kF16, kW4Gemm},
};

// The first pairing of weights of this format.
constexpr Pairing pairing_of(const Format& w) {
  for (const Pairing& pairing : kPairings) {
    if (pairing.w == w) return pairing;
  }
  return {w, w, ""};
}

}  // namespace ng
