// The vector operations of the CPU GEMM at each instruction level.
//
// Vectors travel by reference, since code of two levels disagrees on how to pass them by value.
// Each level widens a chunk of a row at a time, exactly, and leaves it in the order that is
// cheapest: 16-bit values in their own, E4M3 codes in any, and nibble j of each word of E2M1 codes
// in vector j. A sum does not mind, as long as both of its operands have the same order.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __x86_64__
// GCC 12 takes the deliberately undefined operands in this header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/formats.hpp"
#include "core/nvfp4.hpp"
#include "cpu/levels.hpp"

namespace ng::cpu {

static_assert(std::endian::native == std::endian::little);

template <class T>
NG_INLINE void load(T& to, const void* from) {
  std::memcpy(&to, from, sizeof to);
}

template <class T>
NG_INLINE void store(void* to, const T& from) {
  std::memcpy(to, &from, sizeof from);
}

// The scales of a chunk of E2M1 codes lie in words of four, `step` bytes apart.
struct ScaleWords {
  const uint8_t* first = nullptr;
  int64_t step = 0;
};

template <int kLanes>
struct Vectors;

template <>
struct Vectors<4> {
  static constexpr int kLanes = 4;
  using Vector [[gnu::vector_size(16)]] = float;
  // What an E4M3 code of 1 widens to.
  static constexpr float kE4m3Unit = 1;

  static void broadcast(Vector& to, float value) { to = Vector{value, value, value, value}; }

  static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
#ifdef FP_FAST_FMAF
    for (int i = 0; i < kLanes; ++i) sum[i] = std::fma(a[i], b[i], sum[i]);
#else
    sum += a * b;
#endif
  }

  static void widen_e4m3(const uint8_t* codes, Vector (&to)[4]) {
    using Words [[gnu::vector_size(16)]] = uint32_t;
    Words words;
    load(words, codes);
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const Words top = words << 8 * j;
      const Words magnitude = top >> 4 & 0x07F00000;
      // A subnormal code has been given a leading 1, and half the weight of the least exponent.
      const auto as_normal = Vector(magnitude + (120 << 23));
      const Vector as_subnormal = as_normal + as_normal - 0x1p-6F;
      const auto finite = Words(as_subnormal < as_normal ? as_subnormal : as_normal);
      to[j] = Vector(finite | (top & 0x80000000) | Words(magnitude == 0x07F00000));
    }
  }
  static void widen_bf16(const uint8_t* codes, Vector (&to)[2]) { widen<bf16_to_float>(codes, to); }
  static void widen_f16(const uint8_t* codes, Vector (&to)[2]) { widen<f16_to_float>(codes, to); }

  static void widen_e2m1(const uint8_t* codes, ScaleWords scales, Vector (&to)[8]) {
    static constexpr float kValues[16] = {0,     0.5, 1,  1.5,  2,  3,  4,  6,
                                          -0.0F, -.5, -1, -1.5, -2, -3, -4, -6};
    uint32_t words[4];
    load(words, codes);
    const float low = nvfp4_scale_to_float(scales.first[0]);
    const float high = nvfp4_scale_to_float(scales.first[1]);
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) {
      const auto value = [&](int lane) { return kValues[words[lane] >> 4 * j & 15]; };
      to[j] = Vector{value(0), value(1), value(2), value(3)} * Vector{low, low, high, high};
    }
  }

 private:
  template <float (*kToFloat)(uint16_t), int kCount>
  static void widen(const uint8_t* bytes, Vector (&to)[kCount]) {
    uint16_t codes[kCount * kLanes];
    float values[kCount * kLanes];
    load(codes, bytes);
#pragma GCC unroll 1  // Or else it is unrolled before it can be vectorised.
    for (int i = 0; i < kCount * kLanes; ++i) values[i] = kToFloat(codes[i]);
    load(to, values);
  }
};

#ifdef __x86_64__

// Turns E4M3 codes, sign-extended and shifted left by 7, into the FP16 bits of their value / 256.
// The exponent's top bit holds a copy of the sign, and must be set for NaN alone: the one code
// whose increment carries into that bit. Unlike FP32's, FP16's subnormals cost no time.
template <class Shorts>
NG_INLINE void e4m3_to_halves(Shorts& shifted) {
  shifted ^= (shifted + 0x80) & 0x4000;
}

template <>
struct Vectors<8> {
  static constexpr int kLanes = 8;
  using Vector [[gnu::vector_size(32)]] = float;
  using Shorts [[gnu::vector_size(32)]] = uint16_t;
  static constexpr float kE4m3Unit = 0x1p-8F;

  [[gnu::target(NG_AVX2)]] static void broadcast(Vector& to, float value) {
    to = _mm256_set1_ps(value);
  }

  [[gnu::target(NG_AVX2)]] static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum = _mm256_fmadd_ps(a, b, sum);
  }

  [[gnu::target(NG_AVX2)]] static void widen_e4m3(const uint8_t* codes, Vector (&to)[4]) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      const __m256i factors = _mm256_set1_epi16(static_cast<int16_t>(0x80 << 8 * odd));
      auto halves = Shorts(_mm256_maddubs_epi16(factors, bytes));
      e4m3_to_halves(halves);
      to[2 * odd] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
      to[2 * odd + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
    }
  }

  [[gnu::target(NG_AVX2)]] static void widen_bf16(const uint8_t* codes, Vector (&to)[2]) {
    for (int i = 0; i < 2; ++i) {
      const __m128i values = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes) + i);
      to[i] = Vector(_mm256_slli_epi32(_mm256_cvtepu16_epi32(values), 16));
    }
  }

  [[gnu::target(NG_AVX2)]] static void widen_f16(const uint8_t* codes, Vector (&to)[2]) {
    for (int i = 0; i < 2; ++i) {
      to[i] = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes) + i));
    }
  }

  // The table has room for magnitudes only. Its entries hold their own index in bits 28 to 30, so
  // that one exclusive or with the whole nibble takes that out and puts the sign in.
  [[gnu::target(NG_AVX2)]] static void widen_e2m1(const uint8_t* codes, ScaleWords scales,
                                                  Vector (&to)[8]) {
    const __m256i table = __m256i(_mm256_setr_ps(0, 128, 256, 384, 512, 768, 1024, 1536)) ^
                          _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28);
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
    Shorts halves;
    scale_halves(scales.first, scales.first, halves);
    const Vector scale = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) {
      const __m256i nibbles = _mm256_srli_epi32(words, 4 * j);
      const __m256i entries = _mm256_permutevar8x32_epi32(table, nibbles);
      to[j] = Vector(entries ^ _mm256_slli_epi32(nibbles, 28)) * scale;
    }
  }

  // Two words of scales, each scale twice over, as FP16 of their value / 256.
  [[gnu::target(NG_AVX2)]] static void scale_halves(const uint8_t* low, const uint8_t* high,
                                                    Shorts& halves) {
    int32_t words[2];
    load(words[0], low);
    load(words[1], high);
    const __m256i both =
        _mm256_blend_epi32(_mm256_set1_epi32(words[0]), _mm256_set1_epi32(words[1]), 0xF0);
    const Shorts places{0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 1, 1, 2, 2, 3, 3};
    halves = (Shorts(_mm256_shuffle_epi8(both, __m256i(places))) & 0x7F) << 7;
    e4m3_to_halves(halves);
  }
};

template <>
struct Vectors<16> {
  static constexpr int kLanes = 16;
  using Vector [[gnu::vector_size(64)]] = float;
  using Shorts [[gnu::vector_size(64)]] = uint16_t;
  static constexpr float kE4m3Unit = 0x1p-8F;

  [[gnu::target(NG_AVX512)]] static void broadcast(Vector& to, float value) {
    to = _mm512_set1_ps(value);
  }

  [[gnu::target(NG_AVX512)]] static void multiply_add(Vector& sum, const Vector& a,
                                                      const Vector& b) {
    sum = _mm512_fmadd_ps(a, b, sum);
  }

  [[gnu::target(NG_AVX512)]] static void widen_e4m3(const uint8_t* codes, Vector (&to)[4]) {
    const __m512i bytes = _mm512_loadu_si512(codes);
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      const __m512i factors = _mm512_set1_epi16(static_cast<int16_t>(0x80 << 8 * odd));
      auto halves = Shorts(_mm512_maddubs_epi16(factors, bytes));
      e4m3_to_halves(halves);
      to[2 * odd] = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves)));
      to[2 * odd + 1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1));
    }
  }

  [[gnu::target(NG_AVX512)]] static void widen_bf16(const uint8_t* codes, Vector (&to)[2]) {
    for (int i = 0; i < 2; ++i) {
      const __m256i values = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes) + i);
      to[i] = Vector(_mm512_slli_epi32(_mm512_cvtepu16_epi32(values), 16));
    }
  }

  [[gnu::target(NG_AVX512)]] static void widen_f16(const uint8_t* codes, Vector (&to)[2]) {
    for (int i = 0; i < 2; ++i) {
      to[i] = _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes) + i));
    }
  }

  [[gnu::target(NG_AVX512)]] static void widen_e2m1(const uint8_t* codes, ScaleWords scales,
                                                    Vector (&to)[8]) {
    const Vector table =
        Vector{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6} / kE4m3Unit;
    const __m512i words = _mm512_loadu_si512(codes);
    Vectors<8>::Shorts halves;
    Vectors<8>::scale_halves(scales.first, scales.first + scales.step, halves);
    const Vector scale = _mm512_cvtph_ps(__m256i(halves));
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) {
      to[j] = _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * j), table) * scale;
    }
  }
};

#endif  // __x86_64__

// Alternates the lanes of one half of `a` with those of the same half of `b`.
template <int kHalf, class Vector, int... kLane>
NG_INLINE void zip(Vector& to, const Vector& a, const Vector& b,
                   std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kLanes = sizeof...(kLane);
#ifdef __clang__
  to = __builtin_shufflevector(a, b, ((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
#else
  using Indices = decltype(a < b);
  to = __builtin_shuffle(a, b, Indices{((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...});
#endif
}

// Reads the vectors as one row-major matrix with kCount columns, and leaves column j in vector j.
template <class Vector, int kCount>
NG_INLINE void transpose(Vector (&vectors)[kCount]) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  constexpr std::make_integer_sequence<int, kLanes> kEachLane;
  constexpr int kRounds = std::countr_zero(unsigned{kLanes});
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    Vector zipped[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      zip<0>(zipped[2 * i], vectors[i], vectors[i + kCount / 2], kEachLane);
      zip<1>(zipped[2 * i + 1], vectors[i], vectors[i + kCount / 2], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) vectors[i] = zipped[i];
  }
}

}  // namespace ng::cpu
