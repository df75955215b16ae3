// Runs an emitted step of one array as several ranks, on two threads each, many times over the same
// mailboxes. Arguments: ranks, steps, the arena's and a mailbox's size, the table's file, and the file of all
// ranks' arrays, which it replaces.
#include <algorithm>
#include <fstream>
#include <iterator>
#include <thread>
#include <vector>

#include "ffi/step.h"
#include "tests/ffi/expect.h"

extern "C" void mpk_work(const mpk::LaunchHeader* launch);

using Bytes = std::vector<char>;

static Bytes Read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int main(int count, char** arguments) {
  EXPECT(count == 7);
  const int ranks = std::stoi(arguments[1]), steps = std::stoi(arguments[2]);
  Bytes table = Read(arguments[5]), arrays = Read(arguments[6]);
  std::vector<Bytes> mailboxes(ranks, Bytes(std::stoul(arguments[4])));
  mpk::SetOptions(0, /*chaos_seed=*/11);

  const auto run = [&](int rank) {
    Bytes result(arrays.size() / ranks);
    char* const own = arrays.data() + rank * result.size();
    for (int step = 0; step < steps; ++step) {
      Bytes arena(std::stoul(arguments[3]), char(mpk::kUnwrittenByte));
      mpk::Launch launch(5);
      for (void* buffer : std::initializer_list<void*>{own, &rank, table.data(), result.data()})
        launch.Add(buffer);
      launch.AddArena(arena.data(), arena.size());
      launch.AddPeers({unsigned(step), mailboxes[rank].data()});
      for (Bytes& mailbox : mailboxes) launch.Add(mailbox.data());
      unsigned fault = mpk::kNoFault;
      const mpk::LaunchHeader* header = launch.Finish(&fault, 120'000'000'000);
      std::thread helper(mpk_work, header);
      mpk_work(header);
      helper.join();
      EXPECT(fault == mpk::kNoFault);
      std::copy(result.begin(), result.end(), own);
    }
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
  for (std::thread& thread : threads) thread.join();
  std::ofstream(arguments[6], std::ios::binary).write(arrays.data(), arrays.size());
  std::puts("passed");
}
