// The handlers keep no state in XLA. They find their kernel by the call's `key` attribute, a hash of
// the other attributes, so executables with the same step share one kernel and any stage can build it.
#include "ffi/handlers.h"

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "ffi/buffers.h"
#include "ffi/cpu_kernel.h"
#include "ffi/cuda_kernel.h"
#include "ffi/system.h"
#include "xla/ffi/api/ffi.h"

namespace mpk {
namespace {

namespace ffi = xla::ffi;

template <typename T>
T Unwrap(ffi::ErrorOr<T> result) {
  if (!result.has_value()) Fail("malformed custom call: ", result.error().message());
  return *result;
}

void RequireKnownContract(const ffi::Dictionary& attributes) {
  auto contract = attributes.get<int32_t>("contract");
  if (!contract.has_value()) {
    Fail("this step was compiled by another version of jax_mpk, which stored no binary. ",
         "Lower or export it again");
  }
  if (*contract != kLaunchContract) {
    Fail("this step was compiled by another version of jax_mpk, for launch contract ", *contract,
         ", and this one knows contract ", kLaunchContract, ". Upgrade jax_mpk, or export it again");
  }
}

Plan PlanOf(const ffi::Dictionary& attributes) {
  const auto text = [&](const char* name) { return Unwrap(attributes.get<std::string_view>(name)); };
  const auto number = [&](const char* name) { return Unwrap(attributes.get<int32_t>(name)); };
  Plan plan{std::string(text("labels")), number("arch"),         number("workers"),
            number("threads"),           number("shared_bytes"), std::string(text("machine"))};
  if (plan.workers < 1 || plan.workers > 1 << kFaultStageShift) {
    Fail("a step needs from 1 to ", 1 << kFaultStageShift, " workers, not ", plan.workers);
  }
  return plan;
}

template <typename Kernel>
class Registry {
 public:
  // Never destroyed: XLA's threads may still be running a step when the process exits.
  static Registry& Get() {
    static Registry* registry = new Registry;
    return *registry;
  }

  Kernel& Find(const ffi::Dictionary& attributes) {
    const auto key = Unwrap(attributes.get<std::string_view>("key"));
    if (Kernel* kernel = Built(key)) return *kernel;
    RequireKnownContract(attributes);
    // Building only copies or loads the binary. Of two threads that race, the first to finish is kept.
    auto kernel =
        std::make_unique<Kernel>(PlanOf(attributes), Unwrap(attributes.get<std::string_view>("binary")));
    const std::unique_lock lock(mutex_);
    return *kernels_.emplace(key, std::move(kernel)).first->second;
  }

  std::vector<Kernel*> All() {
    const std::shared_lock lock(mutex_);
    std::vector<Kernel*> all;
    for (const auto& [key, kernel] : kernels_) all.push_back(kernel.get());
    return all;
  }

 private:
  Kernel* Built(std::string_view key) {
    const std::shared_lock lock(mutex_);
    const auto found = kernels_.find(key);
    return found == kernels_.end() ? nullptr : found->second.get();
  }

  std::shared_mutex mutex_;
  std::map<std::string, std::unique_ptr<Kernel>, std::less<>> kernels_;
};

// XLA stores 4-bit elements two to a byte, though its FFI counts a byte for each.
Buffer BufferOf(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  const bool is_packed =
      type == ffi::DataType::S4 || type == ffi::DataType::U4 || type == ffi::DataType::F4E2M1FN;
  return {buffer.untyped_data(), is_packed ? (buffer.element_count() + 1) / 2 : buffer.size_bytes()};
}

Launch LaunchOf(const ffi::RemainingArgs& args, const ffi::RemainingRets& rets,
                const ffi::Dictionary& attributes) {
  if (rets.size() == 0) Fail("malformed custom call: it has no arena");
  std::vector<Buffer> operands(args.size()), results(rets.size());
  for (size_t i = 0; i < args.size(); ++i) operands[i] = BufferOf(Unwrap(args.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < rets.size(); ++i) results[i] = BufferOf(*Unwrap(rets.get<ffi::AnyBuffer>(i)));
  const auto aliases = Unwrap(attributes.get<ffi::Span<const int32_t>>("aliases"));
  CheckBuffers(operands, results, {aliases.begin(), aliases.end()});

  Launch launch(operands.size() + results.size());
  for (const Buffer& operand : operands) launch.Add(operand.data);
  for (size_t i = 0; i + 1 < results.size(); ++i) launch.Add(results[i].data);
  launch.AddArena(results.back().data, results.back().bytes);
  return launch;
}

// No exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition, Concat("jax_mpk: ", error.what()));
  }
}

template <typename Kernel>
ffi::Error Instantiate(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded([&] { Registry<Kernel>::Get().Find(attributes); });
}

ffi::Error ExecuteOnCpu(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Guarded([&] {
    const CpuKernel& kernel = Registry<CpuKernel>::Get().Find(attributes);
    Launch launch = LaunchOf(operands, results, attributes);
    kernel.Run(launch);
  });
}

ffi::Error InitializeOnCuda(cuda::Stream stream, ffi::RemainingArgs, ffi::RemainingRets,
                            ffi::Dictionary attributes) {
  return Guarded([&] { Registry<CudaKernel>::Get().Find(attributes).Prepare(stream); });
}

ffi::Error ExecuteOnCuda(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         ffi::Dictionary attributes) {
  return Guarded([&] {
    CudaKernel& kernel = Registry<CudaKernel>::Get().Find(attributes);
    Launch launch = LaunchOf(operands, results, attributes);
    kernel.Run(stream, launch);
  });
}

using Stream = ffi::PlatformStream<cuda::Stream>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCpuInstantiate, Instantiate<CpuKernel>,
                              ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCpuExecute, ExecuteOnCpu,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaInstantiate, Instantiate<CudaKernel>,
                              ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    MpkCudaInitialize, InitializeOnCuda,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaExecute, ExecuteOnCuda,
                              ffi::Ffi::Bind().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

std::vector<std::string> TakeFaults() {
  std::vector<std::string> faults;
  for (CudaKernel* kernel : Registry<CudaKernel>::Get().All()) {
    for (std::string& fault : kernel->TakeFaults()) faults.push_back(std::move(fault));
  }
  return faults;
}

}  // namespace mpk
