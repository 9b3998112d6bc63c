#include "ops/input_format.hpp"

#include <array>

namespace ng::ops {
namespace {

constexpr std::array kActivationNames{
    "the default",        "16-bit", "FP8 with a scale per group", "FP8 with a scale per token",
    "FP8 with one scale", "NVFP4"};

ng_activations default_activations(const Format& w, bool has_input_scale) {
  if (w.element != Element::kE4m3) {
    return has_input_scale && w == formats::kNvfp4 ? NG_ACTIVATIONS_NVFP4 : NG_ACTIVATIONS_16BIT;
  }
  if (has_input_scale) return NG_ACTIVATIONS_FP8_TENSOR;
  return w.scales_sum() ? NG_ACTIVATIONS_FP8_TOKEN : NG_ACTIVATIONS_FP8_GROUP;
}

bool suits(ng_activations activations, const Format& w) {
  if (activations == NG_ACTIVATIONS_NVFP4) return w == formats::kNvfp4;
  if (w == formats::kMxfp4) return true;
  if (w.element != Element::kE4m3) return activations == NG_ACTIVATIONS_16BIT;
  return activations == NG_ACTIVATIONS_FP8_GROUP ? !w.scales_sum()
                                                 : activations != NG_ACTIVATIONS_16BIT;
}

}  // namespace

Status read_activations(const InputChoice& choice, const Format& w, ng_activations& activations) {
  if (choice.activations < NG_ACTIVATIONS_DEFAULT || choice.activations > NG_ACTIVATIONS_NVFP4) {
    return invalid_argument("activations is %d; it should be an ng_activations, from 0 to %d",
                            choice.activations, NG_ACTIVATIONS_NVFP4);
  }
  const Argument& scale = choice.scale;
  const ng_activations usual = default_activations(w, scale.present());
  activations = choice.activations == 0 ? usual : static_cast<ng_activations>(choice.activations);
  const char* name = kActivationNames[activations];
  if (!suits(activations, w)) {
    return unsupported("activations is %s, which %s weights do not meet; by default it is %s", name,
                       format_name(w), kActivationNames[usual]);
  }
  const bool is_nvfp4 = activations == NG_ACTIVATIONS_NVFP4;
  if (is_nvfp4 && !scale.present()) {
    return invalid_argument("%s is absent; NVFP4 activations need it as a global scale",
                            scale.name);
  }
  if (!is_nvfp4 && activations != NG_ACTIVATIONS_FP8_TENSOR && scale.present()) {
    return invalid_argument("%s is given; it should be absent when activations are %s", scale.name,
                            name);
  }
  if (choice.pow2_scales && (activations == NG_ACTIVATIONS_16BIT || scale.present())) {
    return invalid_argument("pow2_scales is set; it should be so only where FP8 scales are found");
  }
  return {};
}

Format input_format(ng_activations activations, const Format& w, const Format& plain) {
  if (activations == NG_ACTIVATIONS_16BIT) return plain;
  if (activations == NG_ACTIVATIONS_NVFP4) return formats::kNvfp4;
  return w.packed() ? formats::kFp8Group : pairing_of(w).x;
}

}  // namespace ng::ops
