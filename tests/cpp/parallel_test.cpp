#include "cpu/parallel.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <vector>

namespace ng::cpu {
namespace {

bool visits_each_index_once(int64_t count, int threads) {
  std::vector<std::atomic<int>> visits(static_cast<size_t>(count));
  parallel_for(count, threads, [&](int64_t index) { ++visits.at(static_cast<size_t>(index)); });
  return std::all_of(visits.begin(), visits.end(), [](const auto& n) { return n == 1; });
}

// Calls `body` on each of `threads` threads, if that many can be inside one loop at the same time.
bool run_together(int threads, const std::function<void()>& body) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  std::atomic<int> arrived{0};
  std::atomic<bool> together{true};
  parallel_for(threads, threads, [&](int64_t /*index*/) {
    ++arrived;
    while (arrived < threads && together) {
      if (std::chrono::steady_clock::now() > deadline) together = false;
      std::this_thread::yield();
    }
    body();
  });
  return together;
}

TEST(ParallelFor, VisitsEachIndexOnce) {
  for (const int threads : {0, 1, 2, 7}) {
    for (const int count : {0, 1, 2, 5, 1000}) {
      EXPECT_TRUE(visits_each_index_once(count, threads)) << count << " on " << threads;
    }
  }
}

TEST(ParallelFor, UsesTheThreadsAskedForAndNoMore) {
  ASSERT_TRUE(run_together(6, [] {}));
  std::mutex mutex;
  std::set<std::thread::id> seen;
  parallel_for(100, 2, [&](int64_t /*index*/) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    const std::scoped_lock lock(mutex);
    seen.insert(std::this_thread::get_id());
  });
  EXPECT_LE(seen.size(), 2U);
}

TEST(ParallelFor, ServesConcurrentAndNestedCallers) {
  std::atomic<int> successes{0};
  EXPECT_TRUE(run_together(4, [&] {
    for (int round = 0; round < 100; ++round) successes += visits_each_index_once(50, 3) ? 1 : 0;
  }));
  EXPECT_EQ(successes, 400);
}

TEST(ParallelFor, GivesAWorkersExceptionToTheCaller) {
  const auto throw_in_workers = [caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != caller) throw std::length_error("from a worker");
  };
  EXPECT_THROW(run_together(3, throw_in_workers), std::length_error);
  EXPECT_TRUE(run_together(3, [] {}));
}

TEST(ParallelFor, WorkersTakeTheCallersFloatingPointMode) {
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    EXPECT_TRUE(run_together(3, [&] { EXPECT_EQ(std::fegetround(), mode); }));
  }
}

TEST(ParallelFor, HasWorkersInAChildForkedWhileBusy) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "a child can inherit AddressSanitizer's own locks from another thread";
#endif
  std::atomic<bool> stop{false};
  ASSERT_TRUE(run_together(3, [] {}));
  std::thread busy([&] {
    while (!stop) parallel_for(8, 3, [](int64_t /*index*/) {});
  });
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);  // Turns a deadlock into a failure.
      _exit(run_together(3, [] {}) ? 0 : 1);
    }
    int status = -1;
    if (child > 0) waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  stop = true;
  busy.join();
}

}  // namespace
}  // namespace ng::cpu
