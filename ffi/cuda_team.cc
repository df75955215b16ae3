#include "ffi/cuda_team.h"

#include <algorithm>

namespace mpk {
namespace {

using cuda::Check;
using cuda::driver;

cuda::Device DeviceOf(cuda::Context context) {
  const cuda::ScopedContext scope(context);
  cuda::Device device;
  Check(driver().CtxGetDevice(&device), "find the device");
  return device;
}

// Access has a direction. XLA has usually enabled it already.
void LetWrite(const CudaRank& writer, const CudaRank& owner) {
  const cuda::Context from = cuda::ContextOf(writer.stream), to = cuda::ContextOf(owner.stream);
  if (from == to) return;
  int can_access = 0;
  Check(driver().DeviceCanAccessPeer(&can_access, DeviceOf(from), DeviceOf(to)), "query peer access");
  const cuda::ScopedContext scope(from);
  const int status = can_access ? driver().CtxEnablePeerAccess(to, 0) : 0;
  if (can_access && (status == 0 || status == cuda::kPeerAccessAlreadyEnabled)) return;
  Fail("GPU ", writer.ordinal, " cannot write to the memory of GPU ", owner.ordinal,
       status ? Concat(" (CUDA error ", status, ")") : "", ", as an exchange inside the kernel must. ",
       kUseFallback);
}

}  // namespace

CudaTeam::CudaTeam(const Plan& plan, const std::vector<CudaRank>& ranks) : plan_(plan) {
  for (const CudaRank& writer : ranks) {
    for (const CudaRank& owner : ranks) LetWrite(writer, owner);
  }
  const cuda::ScopedRelaxedCapture relaxed;
  for (const CudaRank& rank : ranks) {
    Seat& seat = seats_.emplace_back();
    seat.ordinal = rank.ordinal;
    seat.context = cuda::ContextOf(rank.stream);
    const cuda::ScopedContext scope(seat.context);
    seat.fault = cuda::FaultWord::Allocate();
    // Not from XLA's allocator, whose pools and virtual mappings peer access does not cover.
    cuda::DevicePointer mailbox = 0;
    Check(driver().MemAlloc(&mailbox, plan.mailbox_bytes), "allocate a mailbox for the other GPUs");
    seat.mailbox = reinterpret_cast<char*>(mailbox);
  }
}

bool CudaTeam::Consists(const std::vector<CudaRank>& ranks) const {
  return std::equal(seats_.begin(), seats_.end(), ranks.begin(), ranks.end(), [](auto& seat, auto& rank) {
    return seat.ordinal == rank.ordinal && seat.context == cuda::ContextOf(rank.stream);
  });
}

std::vector<int> CudaTeam::Ordinals() const {
  std::vector<int> ordinals;
  for (const Seat& seat : seats_) ordinals.push_back(seat.ordinal);
  return ordinals;
}

void CudaTeam::BeginRun(const std::vector<CudaRank>& ranks) {
  const auto is_in_step = [&](const Seat& seat) { return seat.launches == seats_[0].launches; };
  if (!needs_clearing_ && !HasFault() && std::all_of(seats_.begin(), seats_.end(), is_in_step)) return;

  const auto on_each = [&](auto act) {
    for (size_t at = 0; at < ranks.size(); ++at) {
      const cuda::ScopedContext scope(seats_[at].context);
      act(seats_[at], ranks[at].stream);
    }
  };
  const auto wait = [](Seat&, cuda::Stream stream) {
    Check(driver().StreamSynchronize(stream), "finish a step");
  };
  on_each(wait);
  const std::optional<std::string> fault = TakeFault();
  on_each([&](Seat& seat, cuda::Stream stream) {
    const auto mailbox = reinterpret_cast<cuda::DevicePointer>(seat.mailbox);
    Check(driver().MemsetD8Async(mailbox, 0, plan_.mailbox_bytes, stream), "clear a mailbox");
    seat.launches = 0;
  });
  on_each(wait);  // or one rank's clearing could erase what a faster rank has written
  needs_clearing_ = false;
  if (fault) Fail("in an earlier call, ", *fault);
}

unsigned* CudaTeam::AddTo(Launch& launch, int ordinal) {
  Seat& own =
      *std::find_if(seats_.begin(), seats_.end(), [&](auto& seat) { return seat.ordinal == ordinal; });
  launch.AddPeers({own.launches++, own.mailbox});
  for (const Seat& seat : seats_) launch.Add(seat.mailbox);
  return own.fault.on_device;
}

bool CudaTeam::HasFault() const {
  return std::any_of(seats_.begin(), seats_.end(), [](const Seat& seat) { return seat.fault.IsSet(); });
}

std::optional<std::string> CudaTeam::TakeFault() {
  if (!HasFault()) return std::nullopt;
  std::vector<unsigned> faults;
  for (const Seat& seat : seats_) {
    const cuda::ScopedContext scope(seat.context);
    driver().CtxSynchronize();  // launches still queued would record it again
    faults.push_back(seat.fault.Take());
  }
  needs_clearing_ = true;
  return DescribeFaults(plan_, faults, Ordinals());
}

}  // namespace mpk
