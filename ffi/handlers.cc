// The handlers find their kernel by the call's `key` attribute, a hash of the other attributes, so
// executables with the same step share one kernel and any stage can build it. XLA keeps only a call's Site
// for them.
#include "ffi/handlers.h"

#include <cfenv>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "ffi/buffers.h"
#include "ffi/cpu_kernel.h"
#include "ffi/cuda_ranks.h"
#include "ffi/guarded.h"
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
  if (attributes.contains("ranks")) {
    plan.ranks = number("ranks");
    plan.mailbox_bytes = number("mailbox_bytes");
  }
  const int most = (1 << kFaultStageShift) - (plan.mailbox_bytes ? plan.ranks : 0);
  if (plan.workers < 1 || plan.workers > most)
    Fail("a step needs from 1 to ", most, " workers, not ", plan.workers);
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

// One custom call in one executable. It tells the ranks of that call from those of any other.
template <typename Kept>
struct Site : Kept {
  static inline ffi::TypeId id = {};
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<Site>();
};

template <typename Kernel>
ffi::Error Instantiate(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded([&] { Registry<Kernel>::Get().Find(attributes); });
}

template <typename Kernel, typename Kept>
ffi::ErrorOr<std::unique_ptr<Site<Kept>>> InstantiateWithSite(ffi::RemainingArgs operands,
                                                              ffi::RemainingRets results,
                                                              ffi::Dictionary attributes) {
  if (ffi::Error error = Instantiate<Kernel>(operands, results, attributes); error.failure())
    return ffi::Unexpected(std::move(error));
  return std::make_unique<Site<Kept>>();
}

void Settle(ffi::Promise promise, ffi::Error error) {
  error.success() ? promise.SetAvailable() : promise.SetError(std::move(error));
}

// A rank waits for the others on a thread of its own, since XLA may need its threads to bring them here.
ffi::Future ExecuteOnCpu(Site<CpuSite>* site, ffi::RunId run, int32_t ordinal, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, ffi::Dictionary attributes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  bool is_under_way = false;
  ffi::Error error = Guarded([&] {
    const CpuKernel& kernel = Registry<CpuKernel>::Get().Find(attributes);
    Launch launch = LaunchOf(operands, results, attributes);
    if (kernel.plan().ranks == 1) return kernel.Run(launch);
    std::fenv_t float_mode;
    std::fegetenv(&float_mode);
    std::thread([=, &kernel, seat = site->Join(kernel.plan(), run.run_id, ordinal)]() mutable {
      std::fesetenv(&float_mode);
      Settle(promise, Guarded([&] { kernel.RunAsRank(seat, launch); }));
    }).detach();
    is_under_way = true;
  });
  if (!is_under_way) Settle(promise, std::move(error));
  return future;
}

// XLA runs this stage at the start of every execution, even one that only replays a graph and so never calls
// the next stage. That is how a fault inside a graph is raised.
template <typename Kernel>
ffi::Error InitializeOnCuda(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                            ffi::Dictionary attributes) {
  return Guarded([&] {
    Kernel& kernel = Registry<Kernel>::Get().Find(attributes);
    RequireDriverFor(operands.size() + results.size(), kernel.plan().mailbox_bytes ? kernel.plan().ranks : 0);
    kernel.Prepare(stream);
  });
}

ffi::Error ExecuteOnCuda(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         ffi::Dictionary attributes) {
  return Guarded([&] {
    CudaKernel& kernel = Registry<CudaKernel>::Get().Find(attributes);
    Launch launch = LaunchOf(operands, results, attributes);
    kernel.Run(stream, launch);
  });
}

ffi::Error ExecuteAsRankOnCuda(cuda::Stream stream, Site<CudaSite>* site, ffi::RunId run, int32_t ordinal,
                               ffi::RemainingArgs operands, ffi::RemainingRets results,
                               ffi::Dictionary attributes) {
  return Guarded([&] {
    CudaRanks& ranks = Registry<CudaRanks>::Get().Find(attributes);
    Launch launch = LaunchOf(operands, results, attributes);
    ranks.Run(*site, run.run_id, {ordinal, stream}, launch);
  });
}

template <typename Kernel>
void TakeFaultsOf(std::vector<std::string>& faults) {
  for (Kernel* kernel : Registry<Kernel>::Get().All()) {
    for (std::string& fault : kernel->TakeFaults()) faults.push_back(std::move(fault));
  }
}

using Stream = ffi::PlatformStream<cuda::Stream>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCpuInstantiate, (InstantiateWithSite<CpuKernel, CpuSite>),
                              ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCpuExecute, ExecuteOnCpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::State<Site<CpuSite>>>()
                                  .Ctx<ffi::RunId>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaInstantiate, Instantiate<CudaKernel>,
                              ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    MpkCudaInitialize, InitializeOnCuda<CudaKernel>,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaExecute, ExecuteOnCuda,
                              ffi::Ffi::Bind().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

// Never captured in a graph. XLA builds graphs after a call's last chance to wait for the other ranks, and
// building one allocates memory, which may wait for a kernel that spins on another GPU.
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkRanksInstantiate, (InstantiateWithSite<CudaRanks, CudaSite>),
                              ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    MpkRanksInitialize, InitializeOnCuda<CudaRanks>,
    ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkRanksExecute, ExecuteAsRankOnCuda,
                              ffi::Ffi::Bind()
                                  .Ctx<Stream>()
                                  .Ctx<ffi::State<Site<CudaSite>>>()
                                  .Ctx<ffi::RunId>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

StateType CpuSiteType() { return {&Site<CpuSite>::id, &Site<CpuSite>::kInfo}; }
StateType CudaSiteType() { return {&Site<CudaSite>::id, &Site<CudaSite>::kInfo}; }

std::vector<std::string> TakeFaults() {
  std::vector<std::string> faults;
  TakeFaultsOf<CudaKernel>(faults);
  TakeFaultsOf<CudaRanks>(faults);
  return faults;
}

}  // namespace mpk
