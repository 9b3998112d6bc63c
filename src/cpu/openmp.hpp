// Borrows the threads of a process that uses OpenMP, as PyTorch does.
//
// Those threads spin for milliseconds after each parallel region, so threads of our own would wake
// slowly, and then share their cores with them. The library itself needs no OpenMP.
#pragma once

namespace ng::cpu {

// Calls `body(context)` on each thread of the caller's OpenMP team, if the process has one of just
// `threads` threads, and returns whether it did. `body` must not throw.
bool run_on_openmp_team(int threads, void (*body)(void*), void* context);

}  // namespace ng::cpu
