#include "registry/label.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"

namespace ng::registry {
namespace {

// The few names that share the longest start with a mistyped one.
std::string nearest_names(std::span<const Entry> kernels, std::string_view name) {
  constexpr size_t kShown = 4;
  const auto shared = [&](std::string_view other) {
    return std::ranges::mismatch(name, other).in1 - name.begin();
  };
  std::vector<std::string_view> names;
  for (const Entry& entry : kernels) names.emplace_back(entry.info->name);
  std::ranges::stable_sort(names, std::greater{}, shared);
  names.resize(std::min(names.size(), kShown));
  return join(names, ", ");
}

Status parse_parameter(std::string_view text, Forced& forced) {
  const KernelInfo& kernel = *forced.kernel;
  const size_t equals = text.find('=');
  const std::string name(text.substr(0, equals));
  const auto found = std::find(kernel.parameters.begin(), kernel.parameters.end(), name);
  if (found == kernel.parameters.end()) {
    const std::string known = kernel.parameters.empty() ? "none" : join(kernel.parameters, ", ");
    return invalid_argument("%s, but that kernel has no parameter \"%s\"; it has %s",
                            forced.origin.c_str(), name.c_str(), known.c_str());
  }
  std::optional<int>& value = forced.values.at(found - kernel.parameters.begin());
  const bool repeated = value.has_value();
  if (equals != std::string_view::npos) value = parse_int(text.substr(equals + 1));
  if (repeated || !value.has_value()) {
    return invalid_argument("%s; it should give %s once, as %s=<integer>", forced.origin.c_str(),
                            name.c_str(), name.c_str());
  }
  return {};
}

}  // namespace

std::string label_of(const KernelInfo& kernel, const Config& config) {
  std::string label = kernel.name;
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    label += format("%c%s=%d", i == 0 ? ':' : ',', kernel.parameters[i], config.values.at(i));
  }
  return label;
}

bool Forced::allows(const Config& config) const {
  return std::ranges::equal(values, config.values, [](std::optional<int> wanted, int value) {
    return wanted.value_or(value) == value;
  });
}

Status parse_label(std::span<const Entry> kernels, std::string_view label, const char* source,
                   Forced& forced) {
  forced = {.origin = format("%s is \"%.200s\"", source, std::string(label).c_str())};
  const std::string_view name = label.substr(0, label.find(':'));
  for (const Entry& entry : kernels) {
    if (entry.info->name == name) forced.kernel = entry.info;
  }
  if (forced.kernel == nullptr) {
    return invalid_argument("%s, which is an unknown kernel; it should be a name such as %s",
                            forced.origin.c_str(), nearest_names(kernels, name).c_str());
  }
  if (name.size() == label.size()) return {};
  for (const std::string_view parameter : split(label.substr(name.size() + 1), ",")) {
    NG_TRY(parse_parameter(parameter, forced));
  }
  return {};
}

Status parse_labels(std::span<const Entry> kernels, std::string_view labels, const char* source,
                    std::vector<Forced>& list) {
  for (const std::string_view label : split(labels, " \t\n")) {
    Forced forced;
    NG_TRY(parse_label(kernels, label, source, forced));
    const KernelInfo& kernel = *forced.kernel;
    for (const Forced& earlier : list) {
      for (const std::string_view operation : split(kernel.operation, " ")) {
        if (!competes_for(*earlier.kernel, operation, kernel.max_capability)) continue;
        return invalid_argument(
            "%s names both %s and %s; it should name one kernel for %s on each kind of device",
            source, earlier.kernel->name.c_str(), kernel.name.c_str(),
            std::string(operation).c_str());
      }
    }
    list.push_back(std::move(forced));
  }
  return {};
}

bool serves(const KernelInfo& kernel, std::string_view operation) {
  return std::ranges::count(split(kernel.operation, " "), operation) > 0;
}

bool competes_for(const KernelInfo& kernel, std::string_view operation, int capability) {
  return serves(kernel, operation) && (kernel.max_capability == 0) == (capability == 0);
}

}  // namespace ng::registry
