// Multiplies FP8 matrices with a scale for each row, through the C++ wrapper. This runs on the CPU,
// and then shows how a bad argument is reported.
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <narrowgemm/narrowgemm.hpp>
#include <vector>

int main() {
  using narrowgemm::tensor;
  constexpr int64_t kM = 2, kN = 3, kK = 64;
  constexpr uint8_t kOne = 0x38, kTwo = 0x40;  // In E4M3.
  const std::vector<uint8_t> x(kM * kK, kOne), w(kN * kK, kTwo);
  const std::vector<float> x_scale{1, 0.5}, w_scale{1, 2, 3};
  std::vector<float> out(kM * kN);

  ng_fp8_scaled_gemm_args args{};
  args.x = tensor(x.data(), NG_FLOAT8_E4M3, NG_CPU, {kM, kK});
  args.x_scale = tensor(x_scale.data(), NG_FLOAT32, NG_CPU, {kM});
  args.w = tensor(w.data(), NG_FLOAT8_E4M3, NG_CPU, {kN, kK});
  args.w_scale = tensor(w_scale.data(), NG_FLOAT32, NG_CPU, {kN});
  args.out = tensor(out.data(), NG_FLOAT32, NG_CPU, {kM, kN});

  const ng_plan plan = narrowgemm::plan(args);
  std::vector<uint8_t> scratch(plan.scratch_bytes);
  ng_call call{};
  call.scratch = scratch.data();
  call.scratch_bytes = scratch.size();
  narrowgemm::run(args, call);

  std::cout << plan.label << " gave";
  for (const float value : out) std::cout << ' ' << value;
  std::cout << '\n';

  args.w_scale.shape[0] = 2;
  try {
    narrowgemm::run(args, call);
  } catch (const narrowgemm::Error& error) {
    std::cout << "With too few scales: " << error.what() << '\n';
  }
  return out == std::vector<float>{128, 256, 384, 64, 128, 192} ? EXIT_SUCCESS : EXIT_FAILURE;
}
