// The threads of the CPU kernels.
#pragma once

#include <cstdint>
#include <functional>

namespace ng::cpu {

// The processors that the calling thread may run on.
int processor_count();

// Calls `body` once with each index in [0, count), in no fixed order, on at most `threads` threads,
// of which the caller is one. 0 threads means `processor_count()`.
//
// It may be called from several threads at once, from `body`, and in a forked child. If `body`
// throws, indices not yet begun are dropped, and the caller gets the first exception.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& body);

}  // namespace ng::cpu
