// Runs the workers' lists on any number of threads. A thread takes whichever list's next task is
// ready, so it never blocks on one, and a GPU's plan runs too.
#pragma once

#include <sched.h>

#include "cpu/worker.h"

namespace mpk {

class Lists {
 public:
  explicit Lists(const Launch& launch)
      : launch_(launch),
        table_(*reinterpret_cast<const Table*>(launch.buffers[kTableBuffer])),
        arena_(launch.buffers[kBuffers - 1]),
        chaos_(launch.header.chaos_seed) {
    if constexpr (kRanks > 1) skew();
  }

  void run() {
    u64 stuck_since = 0;
    for (int worker = 0, idle_sweeps = 0; !has_fault();) {
      const Sweep sweep = run_one(worker);
      if (sweep.earliest == kFinished) return;
      if (sweep.ran || sweep.is_busy) stuck_since = 0;
      if (sweep.ran) idle_sweeps = 0;
      if (sweep.ran || ++idle_sweeps < kSweepsBeforeYielding) continue;
      if (kRanks > 1 && idle_sweeps > kSweepsBeforeSleeping) {
        sleep_for(20'000);
      } else {
        sched_yield();
      }
      if (stuck_since == 0) stuck_since = nanoseconds();
      if (nanoseconds() - stuck_since > launch_.header.timeout_ns) time_out(sweep);
    }
  }

 private:
  // A list's progress: the stage and task that it runs next, and whether a thread is running that.
  static constexpr u64 kTaken = 1, kFinished = u64(kStages) << 33;
  static constexpr int kSweepsBeforeYielding = kRanks > 1 ? 1 : 2000;  // another rank may need this core
  static constexpr int kSweepsBeforeSleeping = 16;
  static u64 place(u64 stage, u64 task) { return stage << 33 | task << 1; }
  static u32 stage_of(u64 place) { return place >> 33; }
  static u32 task_of(u64 place) { return u32(place >> 1); }

  struct Sweep {
    bool ran = false, is_busy = false;
    u64 earliest = kFinished;
    int earliest_worker = 0;
  };

  // Stored inverted, since the arena starts as all ones.
  u64* word(int worker) const {
    return reinterpret_cast<u64*>(arena_ + kProgressAt + worker * kProgressBytes);
  }
  u64 progress(int worker) const { return ~__atomic_load_n(word(worker), __ATOMIC_ACQUIRE); }
  int missing_rank(int worker) const {
    if constexpr (kRanks > 1) {
      if (const Trades trades(launch_, worker); trades.is_parked()) return trades.missing_rank();
    }
    return -1;
  }

  void time_out(const Sweep& sweep) {
    const Worker w{launch_, locals_, int(stage_of(sweep.earliest)), sweep.earliest_worker};
    const int rank = missing_rank(w.number);
    rank < 0 ? w.fail() : w.fail(fault_of_rank(w.stage, rank));
  }

  // Under a chaos seed, each rank takes its own order of tasks, and some start late.
  void skew() {
    if (chaos_ == 0) return;
    for (int at = 0; mailbox_of_any(launch_, at) != own_mailbox(launch_); ++at) chaos_ = scramble(chaos_) | 1;
    sleep_for(scramble(chaos_ + nanoseconds()) % 4 * 100'000);
  }

  bool has_fault() {
    if constexpr (kRanks > 1) {
      if (__atomic_load_n(alarm_of(own_mailbox(launch_)), __ATOMIC_ACQUIRE))
        Worker{launch_, locals_, 0, 0}.fail(kAlarmed);
    }
    return __atomic_load_n(reinterpret_cast<u32*>(arena_ + kFaultAt), __ATOMIC_RELAXED) != kNoFault;
  }

  u64 first_from(u32 stage, int worker) const {
    for (; stage < kStages; ++stage) {
      const u32 task = first_task(table_.stages[stage], worker);
      if (task < table_.stages[stage].workers) return place(stage, task);
    }
    return kFinished;
  }

  bool is_ready(u64 next) const {
    const WaitListRow list = table_.wait_lists[stage_of(next)];
    for (u32 at = list.first; at < list.end; ++at) {
      const WaitRow wait = table_.waits[at];
      const StageRow producer = table_.stages[wait.producer];
      const RangeRow range = table_.ranges[wait.first_range + task_of(next)];
      for (u32 task = range.first; task < range.end; ++task) {
        const int worker = (producer.first_worker + task % producer.workers) % kWorkers;
        if (progress(worker) <= (place(wait.producer, task) | kTaken)) return false;
      }
    }
    return true;
  }

  // Staying on one list runs it as far ahead as its events allow, which is what exposes a missing one.
  Sweep run_one(int& worker) {
    Sweep sweep;
    if (chaos_ != 0 && (chaos_ = scramble(chaos_) | 1) % 8 == 1) worker = (chaos_ >> 8) % kWorkers;
    for (int tried = 0; tried < kWorkers; ++tried, worker = (worker + 1) % kWorkers) {
      const u64 seen = progress(worker), next = seen == 0 ? first_from(0, worker) : seen & ~kTaken;
      if (next < sweep.earliest) sweep.earliest = next, sweep.earliest_worker = worker;
      sweep.is_busy |= seen & kTaken;
      if (next == kFinished || seen & kTaken || missing_rank(worker) >= 0 || !is_ready(next)) continue;
      u64 expected = ~seen;
      if (!__atomic_compare_exchange_n(word(worker), &expected, ~(next | kTaken), false, __ATOMIC_ACQUIRE,
                                       __ATOMIC_RELAXED)) {
        sweep.is_busy = true;
        continue;
      }
      __atomic_store_n(word(worker), ~run_task(stage_of(next), task_of(next), worker), __ATOMIC_RELEASE);
      sweep.ran = true;
      break;
    }
    return sweep;
  }

  u64 run_task(u32 stage, u32 task, int worker) {
    const StageRow row = table_.stages[stage];
    if (chaos_ != 0) memset(locals_, kUnwrittenByte, sizeof locals_);
    Worker w{launch_, locals_, int(stage), worker};
    if (task < row.workers) {
      for (int mark = 0; mark < kStarved; ++mark) w.mark(Mark(mark));
      w.record(kStarved, 0);
    }
    const Addresses addresses{launch_, table_.addresses + row.first_address};
    with_routine(row.function,
                 [&](auto routine) __attribute__((noinline)) { decltype(routine)::run(w, addresses, task); });
    w.mark(kEnded);
    if (Trades(launch_, worker).is_parked()) return place(stage, task);
    return task + row.workers < row.tasks ? place(stage, task + row.workers) : first_from(stage + 1, worker);
  }

  const Launch& launch_;
  const Table& table_;
  char* const arena_;
  u64 chaos_;
  alignas(128) char locals_[kLocalBytes + 1];
};

}  // namespace mpk

extern "C" __attribute__((visibility("default"))) void mpk_work(const mpk::LaunchHeader* header) {
  mpk::Lists(*reinterpret_cast<const mpk::Launch*>(header)).run();
}
