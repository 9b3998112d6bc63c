// Converts to and from NVFP4. A thread owns whole blocks of 16 elements, so threads never talk.
#include "core/divisor.hpp"
#include "core/nvfp4_arithmetic.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/kernels.hpp"

namespace ng::portable {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kBlockBytes = kNvfp4Block / 2;

// Deals the visited rows out to threads.
struct Places {
  Divisor row_threads;
  Divisor rows;
  int count;
  int64_t scale_step;  // Between the scales of one thread's blocks.

  // Calls `body(group, row, first block)` for this thread's places.
  template <class Body>
  __device__ void for_each(const Body& body) const {
#pragma unroll 1
    for (uint32_t next = blockIdx.x * blockDim.x + threadIdx.x; next < static_cast<uint32_t>(count);
         next += gridDim.x * blockDim.x) {
      const int index = static_cast<int>(next);
      const int line = index / row_threads;
      body(line / rows, line % rows, index % row_threads);
    }
  }
};

// Bit 3 of nibble i is the sign of element i.
template <ng_dtype kType>
__device__ uint32_t sign_nibbles(const Chunk<kType>& chunk) {
  const uint32_t* words = chunk.words;
  uint32_t even = 0;  // The top bytes of elements 0, 2, 4 and 6.
  uint32_t odd = 0;
  if constexpr (kType == NG_FLOAT32) {
    even = __byte_perm(__byte_perm(words[0], words[2], 0x73), __byte_perm(words[4], words[6], 0x73),
                       0x5410);
    odd = __byte_perm(__byte_perm(words[1], words[3], 0x73), __byte_perm(words[5], words[7], 0x73),
                      0x5410);
  } else {
    const uint32_t low = __byte_perm(words[0], words[1], 0x7351);
    const uint32_t high = __byte_perm(words[2], words[3], 0x7351);
    even = __byte_perm(low, high, 0x5410);
    odd = __byte_perm(low, high, 0x7632);
  }
  return (even >> 4 & 0x08080808) | (odd & 0x80808080);
}

template <ng_dtype kType>
__device__ uint32_t encode_e2m1(const Chunk<kType>& chunk, float factor) {
  // The anchors of all but the two lowest nibbles are shifted out of the word.
  uint32_t word = 0;
#pragma unroll
  for (int i = kChunk - 1; i >= 0; --i) word = word * 16 + anchored_e2m1(chunk.value(i), factor);
  return (word - kIntegerAnchor * 17) | sign_nibbles(chunk);
}

template <ng_dtype kType, int kBlocks>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_nvfp4_kernel(const Nvfp4Problem problem, const Places places,
                          const ptx::Successor successor) {
  using Element = typename Chunk<kType>::Element;
  // Unsigned indices take fewer instructions to widen, and a third of them all go to the set-up.
  places.for_each([&](uint32_t group, uint32_t row, uint32_t first) {
    const uint32_t step = places.row_threads.value();
    const auto filled = static_cast<uint32_t>(row < problem.rows ? problem.blocks : 0);
    const auto* values = problem.values.at<Element>(group, row, 0) + first * kNvfp4Block;
    auto* codes = problem.codes.at<uint8_t>(group, row, 0) + first * kBlockBytes;
    uint8_t* scales = problem.scale_of(group, row, first);
    ptx::follow_earlier_grid(successor);

    Chunk<kType> held[kBlocks][2];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (first + i * step >= filled) continue;
      held[i][0].load_whole(values + i * step * kNvfp4Block);
      held[i][1].load_whole(values + i * step * kNvfp4Block + kChunk);
    }
    const Nvfp4Scaler scaler(filled > 0 ? *problem.global_scale.at<float>(group, row, 0) : 1);
    const auto padded = static_cast<uint32_t>(padded_scale_cols(problem.layout, problem.blocks));
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      uint8_t scale = 0;
      if (first + i * step < filled) {
        scale = scaler.scale(amax_of(held[i]));
        const float factor = scaler.factor(scale);
        *reinterpret_cast<uint2*>(codes + i * step * kBlockBytes) = {
            encode_e2m1(held[i][0], factor), encode_e2m1(held[i][1], factor)};
      }
      if (first + i * step < padded) scales[i * places.scale_step] = scale;
    }
  });
}

template <ng_dtype kType>
__global__ void __launch_bounds__(kMaxThreads)
    dequantize_nvfp4_kernel(const Nvfp4Problem problem, const Places places,
                            const ptx::Successor successor) {
  using Element = typename Chunk<kType>::Element;
  ptx::follow_earlier_grid(successor);
  places.for_each([&](int group, int row, int block) {
    if (block >= problem.blocks) return;
    const uint2 codes =
        problem.codes.at<uint2>(0, 0, 0)[problem.codes.offset(group, row, 0) / kBlockBytes + block];
    const float scale = nvfp4_scale_to_float(*problem.scale_of(group, row, block));
    const float global_scale = problem.global_scale_of(group, row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk<NG_FLOAT32> elements;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        elements.insert(i, float_to_bits(e2m1_to_float((half == 0 ? codes.x : codes.y) >> 4 * i)));
      }
      convert<kType>(elements, [&](float element) {
        return element * scale / global_scale;
      }).store_whole(problem.values.at<Element>(group, row, block * kNvfp4Block + half * kChunk));
    }
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    nvfp4_scalar_kernel(const Nvfp4Problem problem, const ptx::Successor successor) {
  // Converted scales may be those of constant weights, which a GEMM loads before its own wait.
  ptx::follow_earlier_grid(successor.only_if(problem.task != Nvfp4Task::kConvertScales));
  const int64_t rows = problem.visited_rows();
  const int64_t blocks = problem.visited_blocks();
  for (int64_t index = int64_t{blockIdx.x} * kMaxThreads + threadIdx.x;
       index < problem.groups * rows * blocks; index += int64_t{gridDim.x} * kMaxThreads) {
    const int64_t line = index / blocks;
    visit_block(problem, line / rows, line % rows, index % blocks);
  }
}

}  // namespace

Status nvfp4_vector(const Nvfp4Problem& problem, const Config& config, const Launch& launch) {
  const int blocks_each = config.values[kNvfp4BlocksEach];
  const int threads = config.values[kNvfp4Threads];
  const auto row_threads = static_cast<int>(nvfp4_row_threads(problem, blocks_each));
  const auto rows = static_cast<int>(problem.visited_rows());
  const Places places{Divisor(row_threads), Divisor(rows),
                      static_cast<int>(problem.groups * rows * row_threads),
                      scale_offset(problem.layout, 0, 0, row_threads)};
  const cuda::Grid grid{cuda::blocks_for(ceil_div(places.count, threads), launch.target), threads};
  return with_value_type(problem.values.dtype, [&](auto type) {
    constexpr ng_dtype kType = decltype(type)::value;
    auto* launcher = cuda::launch_kernel<quantize_nvfp4_kernel<kType, 1>, Nvfp4Problem, Places>;
    if (blocks_each == 2) launcher = cuda::launch_kernel<quantize_nvfp4_kernel<kType, 2>>;
    if (blocks_each == 4) launcher = cuda::launch_kernel<quantize_nvfp4_kernel<kType, 4>>;
    if (problem.task == Nvfp4Task::kDequantize) {
      launcher = cuda::launch_kernel<dequantize_nvfp4_kernel<kType>>;
    }
    return launcher(grid, launch, problem, places);
  });
}

Status nvfp4_scalar(const Nvfp4Problem& problem, const Config& /*config*/, const Launch& launch) {
  const int64_t count = problem.groups * problem.visited_rows() * problem.visited_blocks();
  const cuda::Grid grid{.blocks = cuda::blocks_for(ceil_div(count, kMaxThreads), launch.target),
                        .threads = kMaxThreads,
                        .writes_weights = problem.task == Nvfp4Task::kConvertScales};
  return cuda::launch_kernel<nvfp4_scalar_kernel>(grid, launch, problem);
}

}  // namespace ng::portable
