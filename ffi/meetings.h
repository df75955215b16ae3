// Where the threads that run one call on several devices find each other.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ffi/system.h"

namespace mpk {

template <typename Member, typename Outcome>
class Meetings {
 public:
  // Waits for `count` members of this run. The last calls `decide(members)` while the others wait, and all
  // get its outcome or its failure. After the timeout, all fail with `explain(members)`, and so do the late.
  template <typename Decide, typename Explain>
  Outcome Join(int64_t run, const Member& member, size_t count, uint64_t timeout_ns, Decide decide,
               Explain explain) {
    std::unique_lock lock(mutex_);
    const auto entry = open_.try_emplace(run, std::make_shared<Meeting>()).first;
    const std::shared_ptr<Meeting> meeting = entry->second;
    meeting->members.push_back(member);
    const auto is_over = [&] { return meeting->outcome || meeting->failure; };
    const auto is_full = [&] { return meeting->members.size() == count; };
    if (is_full()) {
      open_.erase(entry);
      if (!is_over()) Conclude(*meeting, decide, lock);
    } else if (!changed_.wait_for(lock, std::chrono::nanoseconds(timeout_ns), is_over) && !is_full()) {
      meeting->failure = explain(meeting->members);
    }
    changed_.notify_all();
    changed_.wait(lock, is_over);
    if (meeting->failure) Fail(*meeting->failure);
    return *meeting->outcome;
  }

 private:
  struct Meeting {
    std::vector<Member> members;
    std::optional<Outcome> outcome;
    std::optional<std::string> failure;
  };

  template <typename Decide>
  static void Conclude(Meeting& meeting, Decide decide, std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    try {
      Outcome outcome = decide(meeting.members);
      lock.lock();
      meeting.outcome = std::move(outcome);
    } catch (const std::exception& error) {
      lock.lock();
      meeting.failure = error.what();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int64_t, std::shared_ptr<Meeting>> open_;
};

}  // namespace mpk
