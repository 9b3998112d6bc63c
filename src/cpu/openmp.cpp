#include "cpu/openmp.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstring>

// The entry points of GCC's runtime, which Intel's and LLVM's offer too. They are null unless the
// process had one of those when it loaded this library.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void GOMP_parallel(void (*body)(void*), void* context,
                                                             unsigned threads, unsigned flags);
[[gnu::weak, gnu::visibility("default")]] int omp_get_max_threads();
}

namespace ng::cpu {
namespace {

// Whether Linux says that this process has run a new program since it was last forked.
bool started_afresh() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (file == nullptr) return false;
  char line[512] = {};
  const char* name_end = std::fgets(line, sizeof line, file) ? std::strrchr(line, ')') : nullptr;
  std::fclose(file);
  unsigned flags = 0;
  return name_end != nullptr &&
         std::sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkedWithoutExec) == 0;
}

// In a forked child, GCC's runtime waits for ever for the threads of the parent. The fork may have
// come before this library was loaded, or may come later.
std::atomic<bool> team_is_usable{
    GOMP_parallel != nullptr && omp_get_max_threads != nullptr && started_afresh() &&
    pthread_atfork(nullptr, nullptr, [] { team_is_usable = false; }) == 0};

}  // namespace

bool run_on_openmp_team(int threads, void (*body)(void*), void* context) {
  // A team of another size would make the runtime end threads, and start them again later.
  if (!team_is_usable || threads != omp_get_max_threads()) return false;
  GOMP_parallel(body, context, static_cast<unsigned>(threads), 0);
  return true;
}

}  // namespace ng::cpu
