// How the workers turn x into the codes and scales that stay in shared memory.
//
// A team of eight lanes takes a unit, and each member two of its chunks. A thread copies its own
// chunks to shared memory, so all of x is asked for at once and ahead of the weights, and then
// changes them there, in a pass for each step. The arithmetic is the prologue kernels'.
//
// A step that needs a whole row gives a word for each unit to the table of every CTA that shares
// the row. A table's barrier takes an arrival from each worker, and the peers' bytes.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/layer/params.cuh"
#include "cuda/sm90/layer/scaler.hpp"

namespace ng::sm90::layer {

template <Kind kKind>
class Converter {
  static constexpr Role kRole = kKind.role;
  static constexpr ng_dtype kType = kKind.dtype;
  static constexpr bool kConverts = kType != NG_FLOAT8_E4M3;

 public:
  __device__ Converter(const Params& params, const Work<kRole>& work, int warp)
      : params_(params), input_(params.input), layout_(params.layout), work_(work), warp_(warp) {}

  // After the wait for the earlier grid.
  __device__ __forceinline__ void request() {
    if constexpr (kConverts) {
      for_each_unit([&](const Unit& unit) { request_values(unit); });
      if constexpr (kKind.step == Step::kNorm) request_norm_weight();
      if (input_.scaling == Scaling::kGiven) given_ = ptx::ld_global(input_.scales.at<float>(0, 0));
    } else {
      copy_codes();
    }
  }

  // After the cluster's barrier.
  __device__ __forceinline__ void convert() {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    arrive_as_warp(shared_address(kArrivedBarrier));
    if constexpr (kKind.step == Step::kNorm) add_squares();
    if constexpr (kConverts) {
      if (input_.scaling == Scaling::kGroup) [[likely]] {
        for_each_unit([&](const Unit& unit) {
          Chunk chunks[2];
          take_step(chunks, unit);
          quantize(chunks, unit, unit_amax(chunks));
        });
      } else {
        quantize_rows();
      }
    }
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(shared_address(kConvertedBarrier));
  }

 private:
  static constexpr int kTeam = 32 / kWarpUnits;
  static constexpr int kPassUnits = kWorkerWarps * kWarpUnits;
  static constexpr int kChunkBytes = 2 * portable::kChunk;
  static constexpr int kHalf = kScaleBlock / 2;  // The columns between a thread's chunks.
  enum Table { kSquares, kLargest };

  using Chunk = portable::Chunk<kType>;

  struct Unit {
    int row;
    int block;   // Of the CTA's.
    int offset;  // Of this thread's first chunk, in the first plane.
    bool exists;
  };

  __device__ static int member() { return lane_index() % kTeam; }
  __device__ int sharers() const { return kRole == Role::kDown ? 1 : params_.tiling.split.value(); }
  __device__ int first_col(const Unit& unit) const {
    return (work_.blocks.begin + unit.block) * kScaleBlock;
  }
  __device__ int source_row(const Unit& unit) const {
    if constexpr (kRole != Role::kDown) return unit.row;
    return unit.exists ? slot_in(sorting().sorted[work_.x.begin + unit.row]) : 0;
  }
  __device__ int codes_offset(const Unit& unit, int sixteen) const {
    return layout_.codes + 16 * ((unit.block * 8 + sixteen) * layout_.pitch + unit.row);
  }
  __device__ int scale_offset(const Unit& unit) const {
    return layout_.x_scales + 4 * (unit.row * layout_.scale_pitch + unit.block);
  }
  template <class T>
  __device__ static T& at(int offset) {
    return *reinterpret_cast<T*>(shared_memory + offset);
  }

  // Of this team, where `first` is the warp's.
  __device__ Unit unit_at(int first) const {
    const int index = first + lane_index() / kTeam;
    const int row = index / input_.blocks;
    const int block = index - row * input_.blocks.value();
    return {row, block, layout_.units + index * kUnitBytes + member() * kChunkBytes,
            row < work_.x.count && block < work_.blocks.count};
  }

  // Whole warps make the calls, so some units do not exist. Those hold zeros.
  template <class Visit>
  __device__ __forceinline__ void for_each_unit(Visit&& visit) const {
    const int units = work_.x.count * input_.blocks.value();
#pragma unroll 1
    for (int first = warp_ * kWarpUnits; first < units; first += kPassUnits) visit(unit_at(first));
  }

  // These pass through registers, since cp.async is slow where its targets are scattered.
  __device__ __forceinline__ void copy_codes() const {
    constexpr int kPasses = 4;  // In flight together.
    const int units = work_.x.count * input_.blocks.value();
#pragma unroll 1
    for (int first = warp_ * kWarpUnits; first < units; first += kPasses * kPassUnits) {
      uint32_t codes[kPasses][4] = {};
      float scales[kPasses] = {};
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const Unit unit = unit_at(first + i * kPassUnits);
        const int row = source_row(unit);
        const int col = first_col(unit) + 16 * member();
        const float* scale = input_.scales.at<float>(row, 0) +
                             (work_.blocks.begin + unit.block) * input_.scale_col_stride;
        ptx::ld_global_if(unit.exists && col < input_.cols, codes[i],
                          input_.x.at<uint8_t>(row, col));
        ptx::ld_global_if(unit.exists && member() == 0, scales[i], scale);
      }
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const Unit unit = unit_at(first + i * kPassUnits);
        if (!unit.exists) continue;
        at<uint4>(codes_offset(unit, member())) = {codes[i][0], codes[i][1], codes[i][2],
                                                   codes[i][3]};
        if (member() == 0) at<float>(scale_offset(unit)) = scales[i];
      }
    }
  }

  __device__ __forceinline__ void request_values(const Unit& unit) const {
    const int row = source_row(unit);
    const int step = kKind.step == Step::kActivation ? input_.activation.step() : 1;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int col = first_col(unit) + c * kHalf + member() * portable::kChunk;
      const bool outside = !unit.exists || col >= input_.cols;
      const uint32_t target = shared_address(unit.offset + c * 2 * kHalf);
      ptx::cp_async_16_or_zeros(target, input_.x.at<uint16_t>(row, col * step), outside);
      if (kKind.step != Step::kNone && input_.planes == 2) {
        ptx::cp_async_16_or_zeros(target + layout_.plane_bytes,
                                  input_.second.at<uint16_t>(row, col * step), outside);
      }
    }
  }

  // The table of squares shows it to the other threads.
  __device__ __forceinline__ void request_norm_weight() const {
    const int block_bytes = kScaleBlock * input_.weight_bytes;
    const int first = work_.blocks.begin * block_bytes;
#pragma unroll 1
    for (int byte = 16 * threadIdx.x; byte < input_.blocks.value() * block_bytes;
         byte += 16 * 32 * kWorkerWarps) {
      ptx::cp_async_16_or_zeros(shared_address(layout_.norm_weight + byte),
                                static_cast<const char*>(input_.norm_weight) + first + byte,
                                first + byte >= input_.cols * input_.weight_bytes);
    }
  }

  __device__ __forceinline__ void load(Chunk (&chunks)[2], int offset) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) chunks[c].load_whole(shared_memory + offset + c * 2 * kHalf);
  }

  __device__ __forceinline__ void store(const Chunk (&chunks)[2], int offset) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) chunks[c].store_whole(shared_memory + offset + c * 2 * kHalf);
  }

  __device__ __forceinline__ void publish(Table table, const Unit& unit, uint32_t word) const {
    if (!unit.exists || member() >= sharers()) return;
    const int offset = layout_.table(table, input_.rows) +
                       4 * (unit.row * params_.tiling.k_blocks + work_.blocks.begin + unit.block);
    if (kRole == Role::kDown || member() == work_.rank) {
      at<uint32_t>(offset) = word;
    } else {
      ptx::st_async(ptx::mapa(shared_address(offset), member()), word,
                    ptx::mapa(shared_address(kTableBarriers + 8 * table), member()));
    }
  }

  // Leaves a term for each row, which is `finish` of each lane's `fold` of its words.
  template <class Word, class Fold, class Finish>
  __device__ __forceinline__ void reduce_rows(Table table, Fold&& fold, Finish&& finish) const {
    const uint32_t barrier = shared_address(kTableBarriers + 8 * table);
    const int k_blocks = params_.tiling.k_blocks;
    const int bytes = 4 * work_.x.count * (k_blocks - work_.blocks.count);
    ptx::mbarrier_arrive_expect_tx(barrier, threadIdx.x == 0 ? bytes : 0);
    ptx::mbarrier_wait(barrier, 0);
#pragma unroll 1
    for (int row = warp_; row < work_.x.count; row += kWorkerWarps) {
      const Word* words = &at<Word>(layout_.table(table, input_.rows)) + row * k_blocks;
      Word folded = 0;
#pragma unroll 1
      for (int first = 0; first < k_blocks; first += 32) {
        const int block = first + lane_index();
        folded = fold(folded, block < k_blocks ? words[block] : 0);
      }
      const float term = finish(folded);
      if (lane_index() == 0) at<float>(layout_.row_terms + 4 * row) = term;
    }
    ptx::bar_sync<kWorkerWarps>(kWorkersBarrier);
  }

  __device__ float row_term(const Unit& unit) const {
    return unit.exists ? at<float>(layout_.row_terms + 4 * unit.row) : 1;
  }

  // A sum of two 16-bit values that is first rounded to FP32 ends up the same.
  __device__ static void add(Chunk& chunk, const Chunk& other) {
    using Pair = std::conditional_t<kType == NG_BFLOAT16, __nv_bfloat162, __half2>;
#pragma unroll
    for (int i = 0; i < Chunk::kWords; ++i) {
      reinterpret_cast<Pair&>(chunk.words[i]) += reinterpret_cast<const Pair&>(other.words[i]);
    }
  }

  // The clusters take turns to write a row of the sum with the residual.
  __device__ __forceinline__ void add_squares() const {
    for_each_unit([&](const Unit& unit) {
      Chunk chunks[2];
      load(chunks, unit.offset);
      if (input_.planes == 2) {
        Chunk added[2];
        load(added, unit.offset + layout_.plane_bytes);
        const bool writes =
            unit.exists && min(unit.row, params_.tiling.clusters - 1) == work_.cluster;
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          add(chunks[c], added[c]);
          chunks[c].store_whole(shared_memory + unit.offset + c * 2 * kHalf);
          const int col = first_col(unit) + c * kHalf + member() * portable::kChunk;
          if (writes && col < input_.cols)
            chunks[c].store_whole(input_.sum.at<uint16_t>(unit.row, col));
        }
      }
      publish(kSquares, unit, float_to_bits(portable::tile_squares(chunks)));
    });
    reduce_rows<float>(
        kSquares, [](float sum, float squares) { return sum + squares; },
        [&](float sum) { return portable::inverse_rms(sum, input_.inverse_cols, input_.eps); });
  }

  template <ng_dtype kWeight>
  __device__ __forceinline__ void normalize(Chunk (&chunks)[2], const Unit& unit) const {
    const float factor = row_term(unit);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int col = unit.block * kScaleBlock + c * kHalf + member() * portable::kChunk;
      portable::Chunk<kWeight> weights;
      weights.load_whole(shared_memory + layout_.norm_weight + col * element_bytes(kWeight));
      chunks[c] = portable::make_chunk<kType>([&](int i) {
        return normalized(chunks[c].value(i), factor, weights.value(i), input_.weight_offset);
      });
    }
  }

  // The loop keeps the table of activations from being compiled twice.
  __device__ __forceinline__ void activate(Chunk (&chunks)[2], const Unit& unit) const {
#pragma unroll 1
    for (int offset = unit.offset; offset < unit.offset + kUnitBytes; offset += 2 * kHalf) {
      Chunk gate;
      Chunk up;
      gate.load_whole(shared_memory + offset);
      up.load_whole(shared_memory + offset + (input_.planes - 1) * layout_.plane_bytes);
      if (input_.activation.interleaved) portable::separate(gate, up);
      chunks[0] = chunks[1];
      chunks[1] = portable::activate_chunk(input_.activation, gate, up);
    }
  }

  // Gives the values that are to be quantised.
  __device__ __forceinline__ void take_step(Chunk (&chunks)[2], const Unit& unit) const {
    if constexpr (kKind.step == Step::kActivation) return activate(chunks, unit);
    load(chunks, unit.offset);
    if constexpr (kKind.step == Step::kNorm) {
      if (input_.weight_bytes == 2) [[likely]]
        return normalize<kType>(chunks, unit);
      normalize<NG_FLOAT32>(chunks, unit);
    }
  }

  __device__ __forceinline__ static uint32_t unit_amax(const Chunk (&chunks)[2]) {
    uint32_t amax = portable::amax_of(chunks);
#pragma unroll
    for (int distance = 1; distance < kTeam; distance *= 2) {
      amax = max(amax, __shfl_xor_sync(~0U, amax, distance));
    }
    return amax;
  }

  // Under a scale for each row, or a given one.
  __device__ __forceinline__ void quantize_rows() const {
    const bool is_given = input_.scaling == Scaling::kGiven;
    for_each_unit([&](const Unit& unit) {
      Chunk chunks[2];
      take_step(chunks, unit);
      if (is_given) return encode_under(given_, chunks, unit);
      if constexpr (kKind.step != Step::kNone) store(chunks, unit.offset);
      publish(kLargest, unit, unit_amax(chunks));
    });
    if (is_given) return;
    reduce_rows<uint32_t>(
        kLargest, [](uint32_t amax, uint32_t next) { return max(amax, next); },
        [](uint32_t amax) { return bits_to_float(__reduce_max_sync(~0U, amax)); });
    for_each_unit([&](const Unit& unit) {
      Chunk chunks[2];
      load(chunks, unit.offset);
      quantize(chunks, unit, float_to_bits(row_term(unit)));
    });
  }

  __device__ __forceinline__ void quantize(const Chunk (&chunks)[2], const Unit& unit,
                                           uint32_t amax) const {
    if (__all_sync(~0U, ShortScaler::takes(amax) && !input_.pow2_scales)) [[likely]] {
      const float scale = ShortScaler::scale_of(bits_to_float(amax));
      const ShortScaler scaler(scale, ptx::rcp_approx(scale));
      keep(chunks, unit, scale, [&](float value, bool /*inside*/) { return scaler.divide(value); });
    } else {
      encode_under(scale_from_amax(amax, NG_SCALE_AMAX, input_.pow2_scales), chunks, unit);
    }
  }

  __device__ __forceinline__ void encode_under(float scale, const Chunk (&chunks)[2],
                                               const Unit& unit) const {
    const Scaler scaler(scale);
    // Under a scale of 0, the zeros past the end of a row would become NaN.
    keep(chunks, unit, scale,
         [&](float value, bool inside) { return inside ? scaler.divide_any(value) : 0; });
  }

  template <class Divide>
  __device__ __forceinline__ void keep(const Chunk (&chunks)[2], const Unit& unit, float scale,
                                       const Divide& divide) const {
    const int first = codes_offset(unit, member() / 2) + member() % 2 * portable::kChunk;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const bool inside = first_col(unit) + c * kHalf + member() * portable::kChunk < input_.cols;
      const auto codes = portable::convert<NG_FLOAT8_E4M3>(
          chunks[c], [&](float value) { return divide(value, inside); });
      if (unit.exists) codes.store_whole(shared_memory + first + c * kHalf * layout_.pitch);
    }
    if (unit.exists && member() == 0) at<float>(scale_offset(unit)) = scale;
  }

  const Params& params_;
  const Input& input_;
  const Layout& layout_;
  const Work<kRole>& work_;
  const int warp_;
  float given_ = 1;
};

}  // namespace ng::sm90::layer
