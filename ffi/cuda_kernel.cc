#include "ffi/cuda_kernel.h"

#include <memory>

namespace mpk {
namespace {

using cuda::Check;
using cuda::ContextOf;
using cuda::driver;

constexpr uint64_t kDefaultTimeoutNs = 2'000'000'000;
constexpr size_t kOldParameterBytes = 4096;
constexpr int kCudaWithLargeParameters = 12010;
constexpr char kReplan[] = ". Leave out target= to plan for this card";

bool IsCapturing(cuda::Stream stream) {
  int status = cuda::kCaptureStatusNone;
  Check(driver().StreamIsCapturing(stream, &status), "query XLA's stream");
  return status != cuda::kCaptureStatusNone;
}

void RequireSameCard(const Plan& plan, const cuda::DeviceInfo& card) {
  if (card.arch != plan.arch) {
    Fail("this step was planned for sm_", plan.arch, ", but ", card.name, " is sm_", card.arch, kReplan);
  }
  if (card.multiprocessors < plan.workers) {
    Fail("this step was planned for ", plan.workers, " SMs, which must be resident at once, but ", card.name,
         " has ", card.multiprocessors, kReplan);
  }
  if (!card.cooperative) Fail(card.name, " does not support cooperative launches");
}

int Attribute(cuda::Function function, cuda::FunctionAttribute which) {
  int value = 0;
  Check(driver().FuncGetAttribute(&value, which, function), "inspect the kernel");
  return value;
}

void ReserveSharedMemory(const Plan& plan, const cuda::DeviceInfo& card, cuda::Function function) {
  const int needed = plan.shared_bytes + Attribute(function, cuda::kStaticSharedBytes);
  if (needed > card.shared_bytes) {
    Fail("this step needs ", needed, " bytes of shared memory a block, but ", card.name, " has ",
         card.shared_bytes, kReplan);
  }
  Check(driver().FuncSetAttribute(function, cuda::kMaxDynamicSharedBytes, plan.shared_bytes),
        "reserve shared memory");
}

void RequireResidentGrid(const Plan& plan, const cuda::DeviceInfo& card, cuda::Function function) {
  int blocks_an_sm = 0;
  if (plan.threads <= Attribute(function, cuda::kMaxThreadsPerBlock)) {
    Check(driver().MaxActiveBlocksPerMultiprocessor(&blocks_an_sm, function, plan.threads, plan.shared_bytes),
          "compute the kernel's occupancy");
  }
  if (blocks_an_sm * card.multiprocessors < plan.workers) {
    Fail(plan.workers, " blocks of ", plan.threads, " threads and ", plan.shared_bytes,
         " bytes of shared memory cannot be resident at once on ", card.name);
  }
}

size_t ParameterBytes(cuda::Function function) {
  size_t offset = 0, size = 0;
  if (!driver().FuncGetParamInfo.exists()) return 0;
  return driver().FuncGetParamInfo(function, 0, &offset, &size) == 0 ? size : 0;
}

}  // namespace

void RequireDriverFor(size_t buffers, int peers) {
  const size_t pointers = buffers + peers;
  const size_t bytes = sizeof(LaunchHeader) + (peers ? sizeof(PeersHeader) : 0) + pointers * sizeof(void*);
  if (bytes <= kOldParameterBytes) return;
  if (const int version = cuda::DriverVersion(); version < kCudaWithLargeParameters) {
    Fail("a step with ", buffers, " arrays takes ", bytes, " bytes of kernel parameters. Over 4 KB needs ",
         "NVIDIA's driver 530 or newer (CUDA 12.1), and this driver is for CUDA ", version / 1000, '.',
         version % 1000 / 10, ". Upgrade the driver");
  }
}

CudaKernel::CudaKernel(Plan plan, std::string_view cubin) : plan_(std::move(plan)), cubin_(cubin) {
  if (plan_.arch == 0) Fail("this step was planned for the CPU, and cannot run on a GPU", kReplan);
}

CudaKernel::Loaded CudaKernel::Load() const {
  const cuda::ScopedRelaxedCapture relaxed;
  cuda::Device device;
  Check(driver().CtxGetDevice(&device), "find the device");
  const cuda::DeviceInfo card = cuda::Describe(device);
  RequireSameCard(plan_, card);

  cuda::Module module = nullptr;
  Check(driver().ModuleLoadData(&module, cubin_.data()), "load the kernel (is the driver older than NVRTC?)");
  const auto unload = [](cuda::Module refused) { driver().ModuleUnload(refused); };
  std::unique_ptr<cuda::ModuleHandle, decltype(unload)> owner(module, unload);
  cuda::Function function = nullptr;
  Check(driver().ModuleGetFunction(&function, module, "mpk_step"), "find mpk_step in the kernel");
  ReserveSharedMemory(plan_, card, function);
  RequireResidentGrid(plan_, card, function);

  const Loaded loaded{function, ParameterBytes(function), cuda::FaultWord::Allocate()};
  owner.release();  // XLA's graphs may refer to the module until the process ends
  return loaded;
}

const CudaKernel::Loaded& CudaKernel::LoadedIn(cuda::Context context) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = loaded_.find(context); found != loaded_.end()) return found->second;
  }
  // Loading may wait for its device, which may be waiting in a collective for another device's thread,
  // so it holds no lock. Two threads that race leave one spare module behind.
  const Loaded fresh = Load();
  const std::lock_guard lock(mutex_);
  return loaded_.emplace(context, fresh).first->second;
}

const CudaKernel::Loaded& CudaKernel::Prepared(cuda::Stream stream) {
  const cuda::Context context = ContextOf(stream);
  const cuda::ScopedContext scope(context);
  const Loaded& loaded = LoadedIn(context);
  if (loaded.fault.IsSet() && !IsCapturing(stream)) {
    // Launches still queued would record the same fault again after it was cleared.
    Check(driver().StreamSynchronize(stream), "finish the step that timed out");
    if (const unsigned fault = loaded.fault.Take(); fault != kNoFault) {
      Fail("in an earlier call, ", DescribeFault(plan_, fault));
    }
  }
  return loaded;
}

void CudaKernel::Prepare(cuda::Stream stream) { Prepared(stream); }

void CudaKernel::Run(cuda::Stream stream, Launch& launch) {
  Start(stream, launch, Prepared(stream).fault.on_device, kDefaultTimeoutNs);
}

void CudaKernel::Start(cuda::Stream stream, Launch& launch, unsigned* fault, uint64_t default_timeout_ns) {
  const cuda::Context context = ContextOf(stream);
  const cuda::ScopedContext scope(context);
  const Loaded& loaded = LoadedIn(context);
  const size_t padded_bytes = (launch.bytes() + 15) / 16 * 16;
  if (loaded.parameter_bytes != 0 && loaded.parameter_bytes != launch.bytes() &&
      loaded.parameter_bytes != padded_bytes) {
    Fail("the kernel takes ", loaded.parameter_bytes, " bytes of parameters, but the call has ",
         launch.bytes());
  }

  if (launch.arena_bytes() > 0) {
    const auto arena = reinterpret_cast<cuda::DevicePointer>(launch.arena());
    Check(driver().MemsetD8Async(arena, kUnwrittenByte, launch.arena_bytes(), stream), "clear the arena");
  }
  void* parameters[] = {launch.Finish(fault, default_timeout_ns)};
  Check(driver().LaunchCooperativeKernel(loaded.function, plan_.workers, 1, 1, plan_.threads, 1, 1,
                                         plan_.shared_bytes, stream, parameters),
        "launch the megakernel");
}

std::vector<std::string> CudaKernel::TakeFaults() {
  std::unique_lock lock(mutex_);
  const std::map<cuda::Context, Loaded> copies = loaded_;
  lock.unlock();

  std::vector<std::string> faults;
  for (const auto& [context, loaded] : copies) {
    if (!loaded.fault.IsSet()) continue;
    const cuda::ScopedContext scope(context);
    driver().CtxSynchronize();  // as in Run; the fault is reported even if this fails
    if (const unsigned fault = loaded.fault.Take(); fault != kNoFault) {
      faults.push_back(DescribeFault(plan_, fault));
    }
  }
  return faults;
}

}  // namespace mpk
