#include "cpu/parallel.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/openmp.hpp"

namespace ng::cpu {
namespace {

// Workers never end, so a careless thread count must not create them without bound.
constexpr int64_t kMaxThreads = 256;

// Waking a sleeping thread takes tens of microseconds, so a thread first waits that long awake. It
// yields meanwhile, in case there are more threads than processors.
template <class Condition>
void await_briefly(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// One call of parallel_for, on its caller's stack.
struct Job {
  const std::function<void(int64_t)>* body = nullptr;
  int64_t count = 0;
  int vacancies = 0;  // Workers that may still join. This and `helpers` change under the mutex.
  std::atomic<int> helpers{0};
  // The caller's, so that a result does not depend on whether its thread flushes subnormals.
  std::fenv_t floating_point{};
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void drain() noexcept {
    try {
      for (int64_t index = next++; index < count && !failed; index = next++) (*body)(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }

  // Drains it from another thread than the caller's.
  void help() noexcept {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&floating_point);
    drain();
    std::fesetenv(&own);
  }
};

// The untimed wait would tie the library to the libstdc++ of GCC 12, which RHEL 9 lacks.
template <class Condition>
void await(std::condition_variable& signal, std::unique_lock<std::mutex>& lock, Condition done) {
  while (!done()) signal.wait_for(lock, std::chrono::hours(1));
}

// A caller drains its own job and waits only for workers that are inside it, so it finishes even if
// every worker is busy elsewhere or none could be started.
class Pool {
 public:
  void run(Job& job) {
    const int wanted = job.vacancies;
    std::unique_lock lock(mutex_);
    grow(wanted);
    open_jobs_.push_back(&job);
    lock.unlock();
    ++jobs_opened_;
    for (int i = 0; i < wanted; ++i) job_opened_.notify_one();

    job.drain();

    await_briefly([&] { return job.helpers == 0; });
    lock.lock();
    std::erase(open_jobs_, &job);
    await(helper_left_, lock, [&] { return job.helpers == 0; });
  }

 private:
  void grow(int wanted) {
    for (; workers_ < wanted; ++workers_) {
      try {
        std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        return;  // The process is at its limit of threads; fewer give the same result.
      }
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      if (open_jobs_.empty()) {
        const uint64_t seen = jobs_opened_;
        lock.unlock();
        await_briefly([&] { return jobs_opened_ != seen; });
        lock.lock();
      }
      await(job_opened_, lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.vacancies == 0) open_jobs_.erase(open_jobs_.begin());
      ++job.helpers;
      lock.unlock();
      job.help();
      lock.lock();
      if (--job.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable helper_left_;
  std::vector<Job*> open_jobs_;
  std::atomic<uint64_t> jobs_opened_{0};
  int workers_ = 0;
};

// Never destroyed, because its workers wait on it until the process ends.
std::atomic<Pool*> current_pool{nullptr};

// A forked child has none of the workers and may inherit the mutex locked, so it starts afresh.
const bool kForkIsHandled = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; }) == 0;

Pool& pool() {
  Pool* existing = current_pool.load();
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int processor_count() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& body) {
  if (threads <= 0) threads = processor_count();
  const int64_t used = std::min<int64_t>({count, threads, kForkIsHandled ? kMaxThreads : 1});
  if (used <= 1) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  Job job{.body = &body, .count = count, .vacancies = static_cast<int>(used - 1)};
  std::fegetenv(&job.floating_point);
  const auto help = [](void* context) { static_cast<Job*>(context)->help(); };
  if (!run_on_openmp_team(threads, help, &job)) pool().run(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace ng::cpu
