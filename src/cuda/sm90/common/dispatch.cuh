// Instantiates a loop for each of its variants, and launches one by its index. The kernels take
// that index as their template argument, because nvcc cannot write a launch stub for a struct.
#pragma once

#include <utility>

#include "cuda/launch.cuh"
#include "cuda/sm90/common/params.cuh"

namespace ng::sm90 {

template <Loop kLoop, template <size_t> class Entry, size_t kIndex>
Status launch_variant(const Params& params, const Launch& launch) {
  if constexpr (kVariants[kIndex].loop == kLoop) {
    const int cluster = params.schedule.cluster_size.value();
    const cuda::Grid grid{int64_t{params.schedule.clusters.value()} * cluster,
                          kVariants[kIndex].threads(), params.layout.total, cluster};
    return cuda::launch_kernel<Entry<kIndex>::kKernel>(grid, launch, params);
  } else {
    return runtime_error("variant %zu belongs to the other loop", kIndex);
  }
}

template <Loop kLoop, template <size_t> class Entry, size_t... kIndices>
constexpr auto launchers(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{&launch_variant<kLoop, Entry, kIndices>...};
}

template <Loop kLoop, template <size_t> class Entry>
Status dispatch(size_t variant, const Params& params, const Launch& launch) {
  static constexpr auto kLaunchers =
      launchers<kLoop, Entry>(std::make_index_sequence<kVariants.size()>());
  return kLaunchers[variant](params, launch);
}

}  // namespace ng::sm90
