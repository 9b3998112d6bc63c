// The decoders of MXFP4.
#pragma once

#include <algorithm>

#include "cuda/common/decode/e2m1.hpp"

namespace ng::decode {

// For a kernel that scales partial sums.
template <ng_dtype kType>
struct UnscaledMxfp4 : E2m1<kType> {
  using E2m1<kType>::apart, E2m1<kType>::neighbours;
  static constexpr float kDeficit = kType == NG_BFLOAT16 ? 0x1p5F : 0x1p14F;

  NG_HOST_DEVICE static uint32_t apart(uint32_t codes, int pair, uint32_t /*zero_points*/) {
    return raised(apart(codes, pair));
  }
  NG_HOST_DEVICE static uint32_t neighbours(uint32_t codes, int pair, uint32_t /*zero_points*/) {
    return raised(neighbours(codes, pair));
  }

  // From a scale in the word's third byte.
  NG_HOST_DEVICE static float scale(uint32_t word, bool /*is_f16*/) {
    return ue8m0_to_float(static_cast<uint8_t>(word >> 16));
  }

 private:
  // By 2^121, or else the products would underflow.
  NG_HOST_DEVICE static uint32_t raised(uint32_t pair) {
    return kType == NG_BFLOAT16 ? multiply_pairs<kType>(pair, 0x7C007C00) : pair;
  }
};

// FP16 has too few exponents to fold a scale.
template <>
struct Decoder<NG_FORMAT_MXFP4, NG_FLOAT16> : UnscaledMxfp4<NG_FLOAT16> {
  static constexpr bool kFoldsScale = false;
};

// The scale is raised by 2^121. That leaves the least product, 2^-133, exact, and the greatest
// finite. A scale above 2^6 cannot be raised so far, so its `excess` is a second factor. Weights
// that large are rare, and a kernel may look for them first.
template <>
struct Decoder<NG_FORMAT_MXFP4, NG_BFLOAT16> : UnscaledMxfp4<NG_BFLOAT16> {
  static constexpr bool kFoldsScale = true;
  static constexpr bool kMayExceed = true;
  static constexpr uint32_t kScaleBits = 0xFF;

  // The two scales in the low half of `bytes`, raised, and without their excess.
  NG_HOST_DEVICE static uint32_t scales(uint32_t bytes) {
    return (clamped(bytes) + kRaise * kBoth) << kMantissaBits;
  }

  // Not 0 if either has an excess.
  NG_HOST_DEVICE static uint32_t exceeds(uint32_t bytes) {
    return (spread(bytes) + (255 - kGreatest) * kBoth) & 0x100 * kBoth;
  }

  // It is 1 if there is none, and NaN for the scale that is.
  NG_HOST_DEVICE static uint32_t excess(uint32_t bytes) {
    const uint32_t nan = ((spread(bytes) + kBoth) >> 8 & kBoth) * 0x7FFF;
    return (spread(bytes) - clamped(bytes) + 127 * kBoth) << kMantissaBits | nan;
  }

 private:
  static constexpr uint32_t kBoth = 0x10001;
  static constexpr uint32_t kMantissaBits = 7;
  static constexpr uint32_t kRaise = 121;
  static constexpr uint32_t kGreatest = 254 - kRaise;

  NG_HOST_DEVICE static uint32_t spread(uint32_t bytes) { return ptx::prmt(bytes, 0, 0x4140); }

  NG_HOST_DEVICE static uint32_t clamped(uint32_t bytes) {
#ifdef __CUDA_ARCH__
    return __vminu2(spread(bytes), kGreatest * kBoth);
#else
    return std::min(bytes & 0xFF, kGreatest) | std::min(bytes >> 8 & 0xFF, kGreatest) << 16;
#endif
  }
};

// For FP8 tensor cores. The eight magnitudes times a power of two are a table of E4M3 bytes, which
// is exact and needs no subnormal over a window of 12 exponents. So the four blocks of 128 elements
// can share the greatest of their scales, if none lies further below it.
template <>
struct Decoder<NG_FORMAT_MXFP4, NG_FLOAT8_E4M3> {
  static constexpr bool kFoldsScale = false;
  static constexpr float kDeficit = 1;

  struct Window {
    uint32_t top;
    uint32_t drops;  // From that to each of the four scales.

    NG_HOST_DEVICE bool holds_all() const {
      constexpr uint32_t kToCarry = (0x7F - kDeepest) * 0x01010101;
      return ((((drops & 0x7F7F7F7F) + kToCarry) | drops) & 0x80808080) == 0;
    }
  };

  NG_HOST_DEVICE static Window window(uint32_t scales) {
    uint32_t top = 0;
    for (int i = 0; i < 4; ++i) top = std::max(top, ptx::prmt(scales, 0, 0x4440 + i));
    return {top, top * 0x01010101 - scales};
  }

  // What multiplies the sum of the blocks under a window with this top.
  NG_HOST_DEVICE static float scale(uint32_t top) {
    return ue8m0_to_float(static_cast<uint8_t>(top)) * 0x1p-6F;
  }

  // The four codes in the low half of `codes`, of a block that lies `drop` below the top.
  NG_HOST_DEVICE static uint32_t four(uint32_t codes, uint32_t drop) {
    using ptx::kLopA, ptx::kLopB, ptx::kLopC;
    const uint32_t magnitudes =
        ptx::prmt(0x6C686000 - drop * 0x08080800, 0x7C787470 - drop * 0x08080808, codes & 0x7777);
    const uint32_t signs = ptx::prmt(codes << 4, codes, 0x5140);
    return ptx::lop3<kLopA | (kLopB & kLopC)>(magnitudes, signs, 0x80808080);
  }

 private:
  static constexpr uint32_t kDeepest = 11;
};

}  // namespace ng::decode
