// Checks messages to the host and their replies against a pretend driver.
#include <algorithm>
#include <string>
#include <utility>

#include "ffi/host_call.h"
#include "tests/ffi/expect.h"
#include "tests/ffi/fake_driver.h"

namespace {

using namespace mpk;

const auto kStream = reinterpret_cast<cuda::Stream>(1);

std::string Calls() { return std::exchange(fake.calls, ""); }

Buffer BufferOf(std::string& text) { return {text.data(), text.size()}; }

std::string Reply(int64_t run, size_t bytes) {
  std::string reply(bytes, '?');
  Collect(kStream, run, BufferOf(reply), [](std::string_view message, Buffer own) {
    std::fill_n(static_cast<char*>(own.data), own.bytes, message.back());
  });
  return reply;
}

}  // namespace

int main() {
  std::string first = "abc", second = "xyz";
  PrepareToPost(kStream, 3, 4);
  EXPECT(Calls() == "allocate event ");

  // Once it is prepared, a run pins no memory, and waits for nothing but its message.
  Post(kStream, 1, BufferOf(first), 4);
  EXPECT(Calls() == "down record ");
  EXPECT(Reply(1, 4) == "cccc" && Calls() == "await up ");

  // Two threads' runs may share a stream.
  Post(kStream, 1, BufferOf(first), 4);
  Post(kStream, 2, BufferOf(second), 3 << 20);
  EXPECT(Reply(2, 3 << 20) == std::string(3 << 20, 'z') && Reply(1, 4) == "cccc");

  EXPECT(FailsWith("posted no message", [] { Reply(1, 4); }));
  Post(kStream, 3, BufferOf(first), 4);
  EXPECT(FailsWith("longer than", [] { Reply(3, 8 << 20); }));
  std::puts("passed");
}
