// Checks the CUDA launcher's own logic against a pretend driver, where there is no GPU.
#include <cstddef>
#include <cstring>
#include <utility>

#include "ffi/cuda_kernel.h"
#include "tests/ffi/expect.h"
#include "tests/ffi/fake_driver.h"

namespace {

using namespace mpk;

// Binaries in exported steps rely on these.
static_assert(kLaunchContract == 1 && kUnwrittenByte == 0xFF && kNoFault == ~0u && kFaultStageShift == 12);
static_assert(offsetof(LaunchHeader, timeout_ns) == 0 && offsetof(LaunchHeader, fault) == 8 &&
              offsetof(LaunchHeader, chaos_seed) == 16 && sizeof(LaunchHeader) == 24);
static_assert(offsetof(PeersHeader, mailbox) == 8 && sizeof(PeersHeader) == 16 && kAlarmed == ~1u);

const Plan kPlan{"first\nsecond", 90, 132, 384, 200'000, ""};
const std::string kCubin("cu\0bin", 6);
const auto kStream = reinterpret_cast<cuda::Stream>(1), kOtherDevice = reinterpret_cast<cuda::Stream>(2);
float operand;
unsigned char arena[32];

std::string Calls() { return std::exchange(fake.calls, ""); }

void Run(CudaKernel& kernel, int operands = 1) {
  Launch launch(operands + 1);
  for (int i = 0; i < operands; ++i) launch.Add(&operand);
  launch.AddArena(arena, sizeof arena);
  kernel.Run(kStream, launch);
}

void TestRefusals() {
  const auto refused = [](int Plan::* field, int value, const char* message) {
    Plan plan = kPlan;
    plan.*field = value;
    return FailsWith(message, [&] { CudaKernel(plan, "").Prepare(kStream); });
  };
  EXPECT(refused(&Plan::arch, 0, "planned for the CPU"));
  EXPECT(refused(&Plan::arch, 80, "planned for sm_80, but Fake card is sm_90"));
  EXPECT(refused(&Plan::workers, 148, "148 SMs"));
  EXPECT(refused(&Plan::shared_bytes, 232448, "needs 232464 bytes of shared memory"));
  EXPECT(refused(&Plan::threads, 1024, "cannot be resident"));
  fake.blocks_an_sm = 0;
  EXPECT(refused(&Plan::workers, 132, "cannot be resident"));
  fake.blocks_an_sm = 1;
  EXPECT(fake.modules == 0 && fake.current_context == nullptr);
  Calls();
}

void TestLaunches(CudaKernel& kernel) {
  for (cuda::Stream stream : {kStream, kOtherDevice, kStream}) kernel.Prepare(stream);
  EXPECT(Calls() == "load allocate load allocate ");
  EXPECT(std::memcmp(fake.image, kCubin.data(), kCubin.size()) == 0);
  Run(kernel);
  EXPECT(Calls() == "clear launch ");
  EXPECT(fake.grid == 132 && fake.block == 384 && fake.shared_bytes == 200'000);
  EXPECT(fake.first_pointer == &operand && arena[31] == kUnwrittenByte);
  EXPECT(FailsWith("bytes of parameters", [&] { Run(kernel, 3); }));
  EXPECT(Calls().empty() && fake.current_context == nullptr);
}

void TestFaults(CudaKernel& kernel) {
  const auto time_out = [&] {
    fake.fault_to_write = 1 << kFaultStageShift | 7;
    Run(kernel);
    Calls();
  };
  time_out();
  fake.capturing = true;
  Run(kernel);
  EXPECT(Calls() == "clear launch ");
  fake.capturing = false;
  EXPECT(FailsWith("(second) on worker 7", [&] { Run(kernel); }));
  EXPECT(Calls() == "wait " && kernel.TakeFaults().empty());

  time_out();
  EXPECT(kernel.TakeFaults().size() == 1 && kernel.TakeFaults().empty());
  Run(kernel);
  EXPECT(Calls() == "wait clear launch ");

  // Before it replays a graph, XLA only prepares.
  const uint64_t raised = FaultCount();
  time_out();
  kernel.Prepare(kOtherDevice);
  EXPECT(FailsWith("(second) on worker 7", [&] { kernel.Prepare(kStream); }));
  EXPECT(Calls() == "wait " && FaultCount() == raised + 1);
  kernel.Prepare(kStream);
  EXPECT(Calls().empty() && kernel.TakeFaults().empty());

  fake.fault_to_write = kAlarmed;
  Run(kernel);
  EXPECT(FailsWith("ran behind a call", [&] { kernel.Prepare(kStream); }));
}

void TestOldDrivers() {
  fake.version = 12000;
  RequireDriverFor(509, 0);
  EXPECT(FailsWith("4104 bytes of kernel parameters", [] { RequireDriverFor(510, 0); }));
  EXPECT(FailsWith("530 or newer (CUDA 12.1), and this driver is for CUDA 12.0",
                   [] { RequireDriverFor(506, 2); }));
  fake.version = 12010;
  RequireDriverFor(4000, 8);
}

}  // namespace

int main() {
  TestRefusals();
  CudaKernel kernel(kPlan, kCubin);
  TestLaunches(kernel);
  TestFaults(kernel);
  TestOldDrivers();
  std::puts("passed");
}
