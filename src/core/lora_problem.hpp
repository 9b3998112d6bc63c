// The LoRA shrink, expand and look-up as their kernels see them, and what bad indices mean.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/matrix.hpp"

namespace ng {

inline constexpr const char* kLoraShrink = "lora_shrink";
inline constexpr const char* kLoraExpand = "lora_expand";
inline constexpr const char* kLoraLookup = "lora_lookup";

inline constexpr int kMaxLoraSlices = 64;
// Tokens times heads. It lets kernels count rows and tiles in 32 bits.
inline constexpr int kMaxLoraRows = 1 << 26;

// An index as it was loaded. Keeping the load apart from its first use lets a GPU thread have
// several in flight, whatever their types.
struct Index {
  int32_t low = 0;
  int32_t high = 0;
  bool wide = false;

  // Saturated to 32 bits.
  NG_HOST_DEVICE constexpr int value() const {
    if (!wide || high == low >> 31) return low;
    return high < 0 ? INT32_MIN : INT32_MAX;
  }
  NG_HOST_DEVICE constexpr int within(int last) const {
    return std::max(0, std::min(value(), last));
  }
};

// A vector of INT32 or INT64.
struct Indices {
  const char* data = nullptr;
  uint32_t stride_bytes = 0;
  bool present = false;
  bool wide = false;

  // Gives 0, and reads nothing, unless `wanted`.
  NG_HOST_DEVICE Index load(int i, bool wanted = true) const {
    const uint64_t offset = uint64_t{static_cast<uint32_t>(i)} * stride_bytes;
    return {present && wanted ? word(offset) : 0, wide && wanted ? word(offset + 4) : 0, wide};
  }

 private:
  NG_HOST_DEVICE int32_t word(uint64_t offset) const {
    const char* address = data + offset;
#ifdef __CUDA_ARCH__
    return *reinterpret_cast<const int32_t*>(address);
#else
    int32_t value = 0;
    std::memcpy(&value, address, sizeof value);
    return value;
#endif
  }
};

// The positions [begin, end), all within the batch. It is empty if its slot is not in the pool.
struct LoraSegment {
  int begin = 0;
  int end = 0;
  int slot = 0;

  NG_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  NG_HOST_DEVICE constexpr bool continues(const LoraSegment& earlier) const {
    return !empty() && !earlier.empty() && slot == earlier.slot && begin == earlier.end;
  }
};

struct LoraBatch {
  Indices starts;
  Indices ends;  // Lengths if `has_lengths`.
  Indices slots;
  Indices ranks;
  Indices permutation;
  bool has_lengths = false;
  int segments = 0;
  int tokens = 0;
  int pool_slots = 0;
  int max_rank = 0;

  struct Entries {
    Index start;
    Index end;
    Index slot;
  };

  // Those of an empty segment from `segments` on.
  NG_HOST_DEVICE Entries load(int g) const {
    const bool exists = g < segments;
    return {starts.load(g, exists), ends.load(g, exists), slots.load(g, exists)};
  }

  NG_HOST_DEVICE LoraSegment segment(const Entries& entries) const {
    const int start = entries.start.value();
    const int64_t end = int64_t{entries.end.value()} + (has_lengths ? start : 0);
    const bool in_pool = entries.slot.value() >= 0 && entries.slot.value() < pool_slots;
    return {entries.start.within(tokens),
            in_pool ? static_cast<int>(std::max<int64_t>(0, std::min<int64_t>(end, tokens))) : 0,
            in_pool ? entries.slot.value() : 0};
  }
  NG_HOST_DEVICE LoraSegment segment(int g) const { return segment(load(g)); }

  NG_HOST_DEVICE int rank(int slot) const { return ranks.load(slot).within(max_rank); }

  // -1 for an entry of `permutation` that is no token.
  NG_HOST_DEVICE int token(int position, Index entry) const {
    if (!permutation.present) return position;
    return entry.value() >= 0 && entry.value() < tokens ? entry.value() : -1;
  }
  NG_HOST_DEVICE int token(int position) const {
    return token(position, permutation.load(position));
  }
};

// Whether the rows of 16-bit elements are contiguous, and start on multiples of `elements`.
inline bool is_aligned_by(const Matrix& matrix, int elements, int64_t head_stride = 0) {
  return matrix.col_stride == 1 && is_aligned(matrix.data, int64_t{2} * elements) &&
         (matrix.group_stride | matrix.row_stride | head_stride) % elements == 0;
}

// For each token and head, out[:columns] comes from x[:depth] and weights[:columns, :depth]. The
// token's rank narrows `columns` in the shrink and the look-up, and `depth` in the expand.
struct LoraProblem {
  LoraBatch batch;
  Matrix x;                 // Head, token, depth. The look-up has `ids` instead.
  Matrix weights;           // Slot, column, depth.
  Matrix out;               // Head, token, column.
  int64_t head_stride = 0;  // Of `weights`.
  int heads = 1;
  int columns = 0;
  int depth = 0;
  int slices = 1;

  Matrix scalings{};  // Slot and slice, as row and column.
  Indices offsets{};

  Indices ids{};
  Matrix extra{};  // Slot, added token, column.
  int added_tokens = 0;
  int vocabulary = 0;
  bool clamp_ids = false;

  // Whether the rows of `x` and `weights` are whole, aligned chunks of 16 bytes.
  bool reads_chunks() const {
    return depth % 8 == 0 && is_aligned_by(x, 8) && is_aligned_by(weights, 8, head_stride);
  }

  NG_HOST_DEVICE const uint16_t* weights_of(int slot, int head, int column) const {
    return weights.at<uint16_t>(slot, column, 0) + head * head_stride;
  }

  // The column at which slice `i` of the expand starts, given its entry of `offsets`.
  NG_HOST_DEVICE int slice_start(int i, Index entry) const {
    return offsets.present ? entry.within(columns) : i * (columns / slices);
  }
  NG_HOST_DEVICE int slice_start(int i) const { return slice_start(i, offsets.load(i)); }

  NG_HOST_DEVICE uint16_t look_up(int slot, int token, int column) const {
    return embedding(slot, ids.load(token).value(), column);
  }
  NG_HOST_DEVICE uint16_t embedding(int slot, int id, int column) const {
    if (id >= vocabulary) {
      const int added = id - vocabulary;
      if (extra.present())
        return added < added_tokens ? *extra.at<uint16_t>(slot, added, column) : 0;
      id = clamp_ids ? vocabulary - 1 : -1;
    }
    return id >= 0 && id < depth ? *weights.at<uint16_t>(slot, column, id) : 0;
  }
};

}  // namespace ng
