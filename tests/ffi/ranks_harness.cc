// Checks the host's set-up for several cards against a pretend driver, with a thread for each card.
#include <algorithm>
#include <thread>
#include <utility>

#include "ffi/cuda_ranks.h"
#include "tests/ffi/expect.h"
#include "tests/ffi/fake_driver.h"

namespace {

using namespace mpk;
using Errors = std::vector<std::string>;

constexpr int kRanks = 3;
const Plan kPlan{"first\nsum", 90, 132, 384, 200'000, "", kRanks, 256};
const std::vector<int> kCards{3, 1, 2};
constexpr uint64_t kShortNs = 300'000'000;

struct Parameters {
  LaunchHeader header;
  void *operand, *arena;
  PeersHeader peers;
  char* mailboxes[kRanks];
};

const Parameters& LastLaunchOn(int card) {
  return *reinterpret_cast<const Parameters*>(fake.last_parameters.at(card).data());
}

std::string Calls() { return std::exchange(fake.calls, ""); }
bool Has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

int Count(const std::string& calls, const std::string& call) {
  int count = 0;
  for (size_t at = 0; (at = calls.find(call, at)) != std::string::npos; ++at) ++count;
  return count;
}

bool AllHave(const Errors& errors, const char* part) {
  return std::all_of(errors.begin(), errors.end(), [&](auto& error) { return Has(error, part); });
}

bool Passed(const Errors& errors) { return errors == Errors(errors.size()); }

// The last card comes late. The first makes `fewer` launches less than the others.
Errors Run(CudaRanks& ranks, CudaSite& site, const std::vector<int>& cards, int launches = 1, int fewer = 0) {
  static std::atomic<int64_t> runs{0};
  const int64_t run = ++runs;
  Errors errors(cards.size());
  std::vector<std::thread> threads;
  for (size_t at = 0; at < cards.size(); ++at) {
    threads.emplace_back([&, at] {
      if (at + 1 == cards.size()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      try {
        for (int step = at ? 0 : fewer; step < launches; ++step) {
          char arena[8];
          Launch launch(2);
          launch.Add(nullptr);
          launch.AddArena(arena, sizeof arena);
          ranks.Run(site, run, {cards[at], reinterpret_cast<cuda::Stream>(intptr_t{cards[at]})}, launch);
        }
      } catch (const std::runtime_error& error) {
        errors[at] = error.what();
      }
      EXPECT(FakeDriver::current_context == nullptr);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

void TestFirstRun(CudaRanks& ranks, CudaSite& site) {
  fake.peers = {{1, 2}};  // as XLA may have left it
  EXPECT(Passed(Run(ranks, site, kCards, 2)));
  const std::string calls = Calls(), before = calls.substr(0, calls.find("launch"));
  EXPECT(Count(before, "load") == kRanks && Count(before, "mailbox") == kRanks);
  EXPECT(Has(before, "clear clear clear wait wait wait clear") && Count(calls, "launch") == 2 * kRanks);
  EXPECT(fake.peers.size() == kRanks * (kRanks - 1));
  for (const int card : kCards) {
    const Parameters& own = LastLaunchOn(card);
    EXPECT(own.peers.launches == 1 && fake.owners.at(own.peers.mailbox) == card);
    EXPECT(std::count(own.peers.mailbox, own.peers.mailbox + kPlan.mailbox_bytes, 0) == 256);
    for (int at = 0; at < kRanks; ++at) EXPECT(own.mailboxes[at] == LastLaunchOn(at + 1).peers.mailbox);
  }
}

void TestLaterRun(CudaRanks& ranks, CudaSite& site) {
  EXPECT(Passed(Run(ranks, site, kCards)));
  const std::string calls = Calls();
  EXPECT(Count(calls, " ") == 2 * kRanks && Count(calls, "launch") == kRanks);
  EXPECT(LastLaunchOn(1).peers.launches == 2);
}

void TestOtherSites(CudaRanks& ranks) {
  char *const first = LastLaunchOn(1).peers.mailbox, *second = nullptr;
  {
    CudaSite other, elsewhere;
    std::thread beside([&] { EXPECT(Passed(Run(ranks, elsewhere, {4, 5, 6}))); });
    EXPECT(Passed(Run(ranks, other, kCards)));
    beside.join();
    second = LastLaunchOn(1).peers.mailbox;
    EXPECT(second != first && fake.owners.at(LastLaunchOn(4).mailboxes[2]) == 6);
  }
  Calls();
  CudaSite successor;
  EXPECT(Passed(Run(ranks, successor, kCards)));
  EXPECT(LastLaunchOn(1).peers.mailbox == second && !Has(Calls(), "mailbox"));
}

void TestFaults(CudaRanks& ranks, CudaSite& site) {
  const auto time_out = [&] {
    EXPECT(Passed(Run(ranks, site, kCards)));
    *LastLaunchOn(1).header.fault = kAlarmed;
    *LastLaunchOn(2).header.fault = 1 << kFaultStageShift | 0;
    *LastLaunchOn(3).header.fault = 1 << kFaultStageShift | (kRanks + 7);
    LastLaunchOn(3).peers.mailbox[0] = 1;
  };
  const auto starts_afresh = [&] {
    return Passed(Run(ranks, site, kCards)) && LastLaunchOn(3).peers.launches == 0 &&
           LastLaunchOn(3).peers.mailbox[0] == 0 && ranks.TakeFaults().empty();
  };
  const char* const cause = "rank 0 never reached stage 1 (sum), where device 2 waited";
  time_out();
  const Errors errors = Run(ranks, site, kCards);
  EXPECT(AllHave(errors, "in an earlier call") && AllHave(errors, cause) && starts_afresh());
  time_out();
  const Errors taken = ranks.TakeFaults();
  EXPECT(taken.size() == 1 && Has(taken[0], cause) && starts_afresh());
  EXPECT(Passed(Run(ranks, site, kCards, 3, /*fewer=*/1)) && starts_afresh());
}

void TestAbsence(CudaRanks& ranks, CudaSite& site) {
  Calls();
  SetOptions(kShortNs, 0);
  EXPECT(AllHave(Run(ranks, site, {1, 3}), "GPU 2 never arrived"));
  CudaSite fresh;
  const Errors errors = Run(ranks, fresh, {1});
  EXPECT(AllHave(errors, "Of 3 ranks, only those on GPU 1") && AllHave(errors, "fallback=True"));
  SetOptions(0, 0);
  EXPECT(Calls().empty() && Passed(Run(ranks, site, kCards)));
}

void TestRefusals(CudaRanks& ranks) {
  CudaSite site;
  Calls();
  fake.unreachable = {{7, 1}};
  const Errors errors = Run(ranks, site, {1, 2, 7});
  EXPECT(AllHave(errors, "GPU 7 cannot write to the memory of GPU 1") && AllHave(errors, "fallback=True"));
  fake.unreachable = {};
  fake.peer_status = 711;  // too many peers
  EXPECT(AllHave(Run(ranks, site, {1, 2, 8}), "(CUDA error 711)"));
  EXPECT(!Has(Calls(), "launch"));
}

}  // namespace

int main() {
  fake.parameter_bytes = sizeof(Parameters);
  CudaRanks ranks(kPlan, "cubin");
  CudaSite site;
  TestFirstRun(ranks, site);
  TestLaterRun(ranks, site);
  TestOtherSites(ranks);
  TestFaults(ranks, site);
  TestAbsence(ranks, site);
  TestRefusals(ranks);
  std::puts("passed");
}
