#include "ffi/cpu_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>

#include "ffi/system.h"

namespace mpk {
namespace {

// Long enough to bridge the gap between two steps of a decode loop.
constexpr std::chrono::microseconds kSpinBeforeSleep{300};
constexpr long long kMostThreads = 1024;

class Pool {
 public:
  void Run(CpuEntry entry, const LaunchHeader* launch, int helpers) {
    const std::unique_lock owner(owner_, std::try_to_lock);
    if (!owner) return entry(launch);
    helpers = Grow(helpers);
    entry_ = entry;
    launch_ = launch;
    std::fegetenv(&float_mode_);
    returned_ = 0;
    seats_ = helpers;
    if (sleepers_ > 0) {
      const std::lock_guard lock(sleep_);
      for (int i = 0; i < helpers; ++i) wake_.notify_one();
    }
    entry(launch);
    const int entered = helpers - seats_.exchange(0);
    while (returned_ != entered) std::this_thread::yield();
  }

 private:
  int Grow(int wanted) {
    try {
      for (; threads_ < wanted; ++threads_) std::thread([this] { Serve(); }).detach();
    } catch (const std::system_error&) {
      // The process may have no more threads. Fewer still finish the step.
    }
    return std::min(wanted, threads_);
  }

  void Serve() {
    pthread_setname_np(pthread_self(), "jax_mpk");
    for (;;) {
      int seats = AwaitSeats();
      if (seats == 0 || !seats_.compare_exchange_strong(seats, seats - 1)) continue;
      // XLA's threads flush subnormals. A task's bits must not depend on the thread that ran it.
      std::fesetenv(&float_mode_);
      entry_(launch_);
      ++returned_;
    }
  }

  int AwaitSeats() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
    while (std::chrono::steady_clock::now() < deadline) {
      if (const int seats = seats_) return seats;
      std::this_thread::yield();
    }
    std::unique_lock lock(sleep_);
    ++sleepers_;
    if (seats_ == 0) wake_.wait(lock);
    --sleepers_;
    return seats_;
  }

  std::mutex owner_;
  int threads_ = 0;

  // The current step. Only a thread that has taken a seat reads it.
  CpuEntry entry_ = nullptr;
  const LaunchHeader* launch_ = nullptr;
  std::fenv_t float_mode_;

  std::atomic<int> seats_{0};
  std::atomic<int> returned_{0};
  std::atomic<int> sleepers_{0};
  std::mutex sleep_;
  std::condition_variable wake_;
};

// Never destroyed, since its threads outlive static destructors. A forked child has none of them.
Pool& ThePool() {
  static Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
  }();
  return *pool;
}

long long CountCores() {
  cpu_set_t allowed;
  long long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                        : std::thread::hardware_concurrency();
  long long quota = 0, period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && quota > 0 && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  return std::max(cores, 1LL);
}

}  // namespace

int UsableCores() {
  static const int cores = std::min(EnvironmentNumber("JAX_MPK_CPU_THREADS", CountCores(), 1), kMostThreads);
  return cores;
}

void RunOnThreads(CpuEntry entry, const LaunchHeader* launch, int threads) {
  if (threads <= 1) return entry(launch);
  ThePool().Run(entry, launch, threads - 1);
}

}  // namespace mpk
