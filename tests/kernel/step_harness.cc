// Runs an emitted step on several threads, with every buffer in an allocation of its own.
// Arguments: the size of the arena, then a file for each operand and each result.
// A result that is updated in place is given as its operand's number. The results are written back.
#include <cctype>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "csrc/launch.h"
#include "ffi/cpu_pool.h"
#include "tests/ffi/expect.h"

extern "C" void mpk_work(const mpk::LaunchHeader* launch);

namespace {

constexpr int kThreads = 4, kSeeds = 4;
using Bytes = std::vector<char>;

Bytes Read(const char* path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  EXPECT(file.good());
  Bytes bytes(file.tellg());
  file.seekg(0).read(bytes.data(), bytes.size());
  return bytes;
}

std::vector<Bytes> Run(const std::vector<char*>& names, size_t arena_bytes, unsigned long long seed) {
  std::vector<Bytes> buffers;
  std::vector<char*> pointers;
  for (const char* name : names) {
    const bool is_alias = std::isdigit(name[0]);
    buffers.push_back(is_alias ? Bytes() : Read(name));
    pointers.push_back(is_alias ? pointers[std::stoi(name)] : buffers.back().data());
  }
  Bytes arena(arena_bytes, static_cast<char>(mpk::kUnwrittenByte));
  pointers.push_back(arena.data());

  unsigned fault = mpk::kNoFault;
  const mpk::LaunchHeader header{120'000'000'000, &fault, seed};
  Bytes launch(sizeof header + pointers.size() * sizeof(char*));
  std::memcpy(launch.data(), &header, sizeof header);
  std::memcpy(launch.data() + sizeof header, pointers.data(), pointers.size() * sizeof(char*));
  mpk::RunOnThreads(mpk_work, reinterpret_cast<mpk::LaunchHeader*>(launch.data()), kThreads);
  EXPECT(fault == mpk::kNoFault);
  return buffers;
}

}  // namespace

int main(int count, char** arguments) {
  EXPECT(count > 2);
  const size_t arena_bytes = std::stoul(arguments[1]);
  const std::vector<char*> names(arguments + 2, arguments + count);
  const std::vector<Bytes> buffers = Run(names, arena_bytes, 0);
  for (int seed = 1; seed < kSeeds; ++seed) EXPECT(Run(names, arena_bytes, seed) == buffers);
  for (size_t at = 0; at < names.size(); ++at) {
    if (!buffers[at].empty())
      std::ofstream(names[at], std::ios::binary).write(buffers[at].data(), buffers[at].size());
  }
  std::puts("passed");
}
