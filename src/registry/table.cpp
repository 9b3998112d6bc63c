#include "registry/table.hpp"

#include <tuple>

#include "core/gemm_problem.hpp"
#include "core/lora_problem.hpp"
#include "core/nvfp4_problem.hpp"
#include "core/prologue_problem.hpp"
#include "core/quant_problem.hpp"
#include "core/route_problem.hpp"
#include "cpu/gemm_kernels.hpp"
#include "cpu/lora_kernels.hpp"
#include "cpu/nvfp4_kernels.hpp"
#include "cpu/prologue_kernels.hpp"
#include "cpu/quant_kernels.hpp"
#include "cpu/route_kernels.hpp"
#include "cuda/lora/kernels.hpp"
#include "cuda/portable/gemm_kernels.hpp"
#include "cuda/prologue/kernels.hpp"
#include "cuda/quantize/kernels.hpp"
#include "cuda/route/kernels.hpp"
#include "cuda/sm120/gemm_kernels.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/dense/plan.hpp"
#include "cuda/sm90/layer/plan.hpp"
#include "cuda/sm90/ragged/plan.hpp"
#include "cuda/sm90/skinny/plan.hpp"
#include "cuda/sm90/w4_stream/plan.hpp"
#include "cuda/sm90/w4_tile/plan.hpp"

namespace ng::registry {
namespace {

template <class T, class... Rest>
std::vector<T> concatenate(std::vector<T> first, const Rest&... rest) {
  (first.insert(first.end(), rest.begin(), rest.end()), ...);
  return first;
}

// One list for each problem type. Never destroyed, since calls may outlast the start of exit.
const auto& tables() {
  static const auto* const lists = new auto(std::make_tuple(
      concatenate(sm90::gemm_kernels(), sm90::dense::gemm_kernels(), sm90::dense::gated_kernels(),
                  sm90::layer::gemm_kernels(), sm90::ragged::gemm_kernels(),
                  sm90::ragged::gated_kernels(), sm90::w4::stream_kernels(),
                  sm90::w4::tile_kernels(), sm90::skinny::gemm_kernels(), sm120::gemm_kernels(),
                  portable::gemm_kernels(), cpu::gemm_kernels()),
      concatenate(portable::nvfp4_kernels(), cpu::nvfp4_kernels()),
      concatenate(portable::quant_kernels(), cpu::quant_kernels()),
      concatenate(portable::prologue_kernels(), cpu::prologue_kernels()),
      concatenate(portable::route_kernels(), cpu::route_kernels()),
      concatenate(portable::lora_kernels(), cpu::lora_kernels())));
  return *lists;
}

}  // namespace

template <class Problem>
const std::vector<Kernel<Problem>>& kernels_for() {
  return std::get<std::vector<Kernel<Problem>>>(tables());
}

template const std::vector<Kernel<GemmProblem>>& kernels_for();
template const std::vector<Kernel<Nvfp4Problem>>& kernels_for();
template const std::vector<Kernel<QuantProblem>>& kernels_for();
template const std::vector<Kernel<PrologueProblem>>& kernels_for();
template const std::vector<Kernel<RouteProblem>>& kernels_for();
template const std::vector<Kernel<LoraProblem>>& kernels_for();

const std::vector<Entry>& all_kernels() {
  static const auto* const entries = new auto(
      std::apply([](const auto&... lists) { return concatenate(entries_of(lists)...); }, tables()));
  return *entries;
}

}  // namespace ng::registry
