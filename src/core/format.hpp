// What the formats of a GEMM's operands are. Checks, plan keys and the reference read these rows.
#pragma once

#include <array>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "narrowgemm/matmul.h"

namespace ng {

// The K extent of an FP8 scale block, and the N extent of a weight's.
inline constexpr int kScaleBlock = 128;
// Likewise in the formats that only the CPU and the general portable kernel take.
inline constexpr int kSmallBlock = 32;

enum class Element : uint8_t { kBf16, kF16, kE4m3, kE2m1 };

enum class ScaleType : uint8_t {
  kNone,
  kFloat32,
  kFloat32OrUe8m0,  // The latter as INT32 words of four bytes along K.
  kUe4m3,           // Bytes in a ScaleLayout.
};

NG_HOST_DEVICE constexpr int bits_of(Element element) {
  if (element == Element::kE2m1) return 4;
  return element == Element::kE4m3 ? 8 : 16;
}

inline constexpr int16_t kWholeRow = -1;

struct Format {
  uint8_t id = NG_FORMAT_16BIT;
  Element element = Element::kBf16;
  ScaleType scale_type = ScaleType::kNone;
  uint8_t scale_rows = 1;  // The elements that share a scale: a row, or a square,
  int16_t scale_cols = 0;  // and this much of K.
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

  // What a scale multiplies: the finished sum, the sum of a span of K, or each element (exactly).
  NG_HOST_DEVICE constexpr bool scales_sum() const { return scale_cols == kWholeRow; }
  NG_HOST_DEVICE constexpr bool scales_spans() const {
    return scale_type == ScaleType::kFloat32OrUe8m0;
  }
  NG_HOST_DEVICE constexpr bool scales_elements() const { return scale_type == ScaleType::kUe4m3; }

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
  kFp8Block32{NG_FORMAT_FP8_32X32,   Element::kE4m3, ScaleType::kFloat32OrUe8m0, 32,  32};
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
};

// The first pairing of weights of this format.
constexpr Pairing pairing_of(const Format& w) {
  for (const Pairing& pairing : kPairings) {
    if (pairing.w == w) return pairing;
  }
  return {w, w, ""};
}

}  // namespace ng
