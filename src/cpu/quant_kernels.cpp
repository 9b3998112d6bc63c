#include "cpu/quant_kernels.hpp"

#include "cpu/levels.hpp"

namespace ng::cpu {

std::vector<Kernel<QuantProblem>> quant_kernels() {
  const auto reference = [](const char* name, const char* operation) {
    return KernelInfo{.name = name,
                      .operation = operation,
                      .formats = "fp32, fp16 or bf16 values; e4m3 codes; fp32 scales",
                      .tags = "reference",
                      .priority = kReferencePriority};
  };
  const auto threaded = [&](const char* name, const char* operation) {
    KernelInfo info = reference(name, operation);
    info.tags = "threaded";
    info.priority = kPortablePriority;
    info.parameters = {kLevelParameter};
    return info;
  };
  const auto levels = configure_levels<QuantProblem>;
  return {
      {reference("cpu_quantize_reference", kQuantizeFp8), {}, quantize_reference},
      {threaded("cpu_quantize_threaded", kQuantizeFp8), levels, quantize_threaded},
      {reference("cpu_dequantize_reference", kDequantizeFp8), {}, dequantize_reference},
      {threaded("cpu_dequantize_threaded", kDequantizeFp8), levels, dequantize_threaded},
  };
}

}  // namespace ng::cpu
