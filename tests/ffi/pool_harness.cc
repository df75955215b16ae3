// Drives the CPU thread pool from several callers, across sleeps and across a fork.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <thread>
#include <vector>

#include "ffi/cpu_pool.h"
#include "tests/ffi/expect.h"

namespace {

constexpr int kThreads = 4, kTasks = 64;

struct Job {
  mpk::LaunchHeader header{};
  std::atomic<int> next{0}, arrived{0};
  int done[kTasks] = {};
};

Job& JobOf(const mpk::LaunchHeader* header) {
  return *reinterpret_cast<Job*>(const_cast<mpk::LaunchHeader*>(header));
}

void ShareTasks(const mpk::LaunchHeader* header) {
  Job& job = JobOf(header);
  for (int task; (task = job.next++) < kTasks;) {
    if (task % 16 == 0) std::this_thread::yield();
    ++job.done[task];
  }
}

// Returns only once every thread has come, each with the caller's floating-point mode.
void Meet(const mpk::LaunchHeader* header) {
  EXPECT(std::fegetround() == FE_UPWARD);
  ++JobOf(header).arrived;
  while (JobOf(header).arrived < kThreads) std::this_thread::yield();
}

void RunJobs() {
  for (int round = 0; round < 500; ++round) {
    Job job;
    mpk::RunOnThreads(ShareTasks, &job.header, 1 + round % kThreads);
    for (int count : job.done) EXPECT(count == 1);
  }
}

void MeetOnAllThreads() {
  Job job;
  std::fesetround(FE_UPWARD);
  mpk::RunOnThreads(Meet, &job.header, kThreads);
  std::fesetround(FE_TONEAREST);
  EXPECT(job.arrived == kThreads);
}

}  // namespace

int main() {
  std::vector<std::thread> callers;
  for (int i = 0; i < 3; ++i) callers.emplace_back(RunJobs);
  for (std::thread& caller : callers) caller.join();

  for (int pause = 0; pause < 2000; pause += 50) {  // finds the pool spinning, falling asleep and asleep
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    MeetOnAllThreads();
  }

#ifdef TEST_FORK
  if (fork() == 0) {
    MeetOnAllThreads();
    _exit(0);
  }
  int status = -1;
  wait(&status);
  EXPECT(status == 0);
#endif
  std::puts("passed");
}
