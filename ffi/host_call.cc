#include "ffi/host_call.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "ffi/system.h"

namespace mpk {
namespace {

using cuda::Check;
using cuda::driver;

// Pinned memory for a message and then its reply. It serves one stream, whose order keeps a reply from
// being overwritten: the next is written only after a later message has come.
struct Staging {
  char* memory;
  size_t capacity, message_bytes;
  cuda::Event has_come;
};

class Stagings {
 public:
  // Never destroyed: XLA's threads may still be running a program when the process exits.
  static Stagings& Get() {
    static Stagings* stagings = new Stagings;
    return *stagings;
  }

  Staging Take(cuda::Stream stream, size_t bytes) {
    {
      const std::lock_guard lock(mutex_);
      std::vector<Staging>& idle = idle_[stream];
      const auto found =
          std::find_if(idle.begin(), idle.end(), [&](auto& own) { return own.capacity >= bytes; });
      if (found != idle.end()) {
        const Staging staging = *found;
        idle.erase(found);
        return staging;
      }
    }
    const cuda::ScopedRelaxedCapture relaxed;
    size_t capacity = kLeastBytes;
    while (capacity < bytes) capacity *= 2;
    void* memory = nullptr;
    cuda::Event event = nullptr;
    Check(driver().MemHostAlloc(&memory, capacity, cuda::kHostAllocPortable), "pin memory for a message");
    Check(driver().EventCreate(&event, cuda::kEventDisableTiming), "create an event");
    return {static_cast<char*>(memory), capacity, 0, event};
  }

  void GiveBack(cuda::Stream stream, Staging staging) {
    const std::lock_guard lock(mutex_);
    idle_[stream].push_back(staging);
  }

  void Keep(cuda::Stream stream, int64_t run, Staging staging) {
    const std::lock_guard lock(mutex_);
    if (!posted_.emplace(std::pair(stream, run), staging).second) Fail("a run posted two messages at once");
  }

  Staging TakeKept(cuda::Stream stream, int64_t run) {
    const std::lock_guard lock(mutex_);
    const auto kept = posted_.extract({stream, run});
    if (!kept) Fail("a run awaits a reply, but posted no message");
    return kept.mapped();
  }

 private:
  static constexpr size_t kLeastBytes = 1 << 20;

  std::mutex mutex_;
  std::map<cuda::Stream, std::vector<Staging>> idle_;
  std::map<std::pair<cuda::Stream, int64_t>, Staging> posted_;
};

size_t Aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

cuda::DevicePointer OnDevice(Buffer buffer) { return reinterpret_cast<cuda::DevicePointer>(buffer.data); }

}  // namespace

void PrepareToPost(cuda::Stream stream, size_t message_bytes, size_t reply_bytes) {
  const cuda::ScopedContext context(cuda::ContextOf(stream));
  Stagings::Get().GiveBack(stream, Stagings::Get().Take(stream, Aligned(message_bytes) + reply_bytes));
}

void Post(cuda::Stream stream, int64_t run, Buffer message, size_t reply_bytes) {
  const cuda::ScopedContext context(cuda::ContextOf(stream));
  Staging staging = Stagings::Get().Take(stream, Aligned(message.bytes) + reply_bytes);
  staging.message_bytes = message.bytes;
  Check(driver().MemcpyDtoHAsync(staging.memory, OnDevice(message), message.bytes, stream), "post a message");
  Check(driver().EventRecord(staging.has_come, stream), "record an event");
  Stagings::Get().Keep(stream, run, staging);
}

void Collect(cuda::Stream stream, int64_t run, Buffer reply, const Answer& answer) {
  const cuda::ScopedContext context(cuda::ContextOf(stream));
  const Staging staging = Stagings::Get().TakeKept(stream, run);
  const size_t offset = Aligned(staging.message_bytes);
  if (offset + reply.bytes > staging.capacity) Fail("a reply is longer than its message said");
  Check(driver().EventSynchronize(staging.has_come), "wait for a message");
  answer({staging.memory, staging.message_bytes}, {staging.memory + offset, reply.bytes});
  Check(driver().MemcpyHtoDAsync(OnDevice(reply), staging.memory + offset, reply.bytes, stream),
        "send a reply");
  Stagings::Get().GiveBack(stream, staging);
}

}  // namespace mpk
