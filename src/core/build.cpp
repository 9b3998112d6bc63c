#include "core/build.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace ng {

const char* version() { return NG_VERSION; }

const char* built_architectures() { return NG_ARCHITECTURES; }

int serving_architecture(std::string_view architectures, int capability) {
  int best = 0;
  for (std::string_view name : split(architectures, " ")) {
    const bool specific = name.ends_with('a');
    if (specific) name.remove_suffix(1);
    const int number = parse_int(name).value_or(0);
    if (specific ? number == capability : number <= capability) best = std::max(best, number);
  }
  return best;
}

}  // namespace ng
