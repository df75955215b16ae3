#include "ffi/cuda_driver.h"

#include "csrc/launch.h"

namespace mpk::cuda {

const Driver& driver() {
  static const Driver loaded = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) Fail("the NVIDIA driver was not found: ", dlerror());
    return Driver{library};
  }();
  return loaded;
}

void Check(int status, const char* action) {
  if (status == 0) return;
  const char *name = nullptr, *meaning = nullptr;
  driver().GetErrorName(status, &name);
  driver().GetErrorString(status, &meaning);
  Fail("CUDA could not ", action, ": ", meaning ? meaning : "unknown error", " (", name ? name : "code", ' ',
       status, ")");
}

int DriverVersion() {
  int version = 0;
  Check(driver().DriverGetVersion(&version), "report its version");
  return version;
}

DeviceInfo Describe(Device device) {
  const auto attribute = [device](DeviceAttribute which) {
    int value = 0;
    Check(driver().DeviceGetAttribute(&value, which, device), "describe the device");
    return value;
  };
  char name[256] = {};
  Check(driver().DeviceGetName(name, sizeof name - 1, device), "name the device");
  int kilohertz = 0;  // stays 0 on devices that do not report it
  driver().DeviceGetAttribute(&kilohertz, kMemoryClockKilohertz, device);
  const double transfers_a_second = 2e3 * kilohertz;  // both clock edges
  return {name,
          10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor),
          attribute(kMultiprocessorCount),
          attribute(kSharedBytesOptIn),
          transfers_a_second * attribute(kMemoryBusBits) / 8,
          attribute(kCooperativeLaunch) != 0};
}

DeviceInfo DescribeOrdinal(int ordinal) {
  Check(driver().Init(0), "start");
  Device device;
  Check(driver().DeviceGet(&device, ordinal), "find the device");
  return Describe(device);
}

Context ContextOf(Stream stream) {
  Context context = nullptr;
  Check(driver().StreamGetCtx(stream, &context), "find the context of XLA's stream");
  return context;
}

ScopedContext::ScopedContext(Context context) : context_(context) {
  Check(driver().CtxGetCurrent(&previous_), "read the current context");
  if (previous_ != context_) Check(driver().CtxSetCurrent(context_), "enter XLA's context");
}

ScopedContext::~ScopedContext() {
  if (previous_ != context_) driver().CtxSetCurrent(previous_);
}

FaultWord FaultWord::Allocate() {
  void* host = nullptr;
  Check(driver().MemHostAlloc(&host, sizeof(unsigned), kHostAllocPortable | kHostAllocDeviceMap),
        "allocate the fault word");
  DevicePointer mapped = 0;
  Check(driver().MemHostGetDevicePointer(&mapped, host, 0), "map the fault word");
  *static_cast<unsigned*>(host) = kNoFault;
  return {static_cast<unsigned*>(host), reinterpret_cast<unsigned*>(mapped)};
}

bool FaultWord::IsSet() const { return __atomic_load_n(on_host, __ATOMIC_RELAXED) != kNoFault; }
unsigned FaultWord::Take() const { return __atomic_exchange_n(on_host, kNoFault, __ATOMIC_SEQ_CST); }

}  // namespace mpk::cuda
