// What this build holds.
#pragma once

#include <string_view>

namespace ng {

const char* version();

// Such as "80 90a"; empty without CUDA.
const char* built_architectures();

// The one of `architectures` whose code a GPU of this capability runs, or 0 if there is none. A
// plain architecture serves all later GPUs through its PTX; one that ends in "a" only its own.
int serving_architecture(std::string_view architectures, int capability);

}  // namespace ng
