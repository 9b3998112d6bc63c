#include "cpu/quant_kernels.hpp"

namespace ng::cpu {

std::vector<Kernel<QuantProblem>> quant_kernels() {
  const auto describe = [](const char* name, const char* operation, int priority) {
    return KernelInfo{.name = name,
                      .operation = operation,
                      .formats = "fp32, fp16 or bf16 values; e4m3 codes; fp32 scales",
                      .tags = priority == kReferencePriority ? "reference" : "threaded",
                      .priority = priority};
  };
  return {
      {describe("cpu_quantize_reference", kQuantizeFp8, kReferencePriority),
       {},
       quantize_reference},
      {describe("cpu_quantize_threaded", kQuantizeFp8, kPortablePriority), {}, quantize_threaded},
      {describe("cpu_dequantize_reference", kDequantizeFp8, kReferencePriority),
       {},
       dequantize_reference},
      {describe("cpu_dequantize_threaded", kDequantizeFp8, kPortablePriority),
       {},
       dequantize_threaded},
  };
}

}  // namespace ng::cpu
