// A step compiled for a GPU, and its loaded copy in each CUDA context.
#pragma once

#include <map>
#include <mutex>

#include "ffi/cuda_driver.h"
#include "ffi/step.h"

namespace mpk {

// Fails if the driver is too old for the parameters of a step with so many buffers and ranks' mailboxes.
void RequireDriverFor(size_t buffers, int peers);

class CudaKernel {
 public:
  // Needs no device.
  CudaKernel(Plan plan, std::string_view cubin);

  // Loads the kernel for the stream's device. Fails if the plan does not fit that device, or, outside a graph
  // capture, with an earlier launch's fault.
  void Prepare(cuda::Stream stream);

  // Prepares, clears the arena and launches.
  void Run(cuda::Stream stream, Launch& launch);

  // The same for a caller that keeps a fault word of its own.
  void Start(cuda::Stream stream, Launch& launch, unsigned* fault, uint64_t default_timeout_ns);

  const Plan& plan() const { return plan_; }

  // Describes and forgets the faults on every device. Empty if there were none.
  std::vector<std::string> TakeFaults();

 private:
  struct Loaded {
    cuda::Function function;
    size_t parameter_bytes;  // 0 if the driver is too old to say
    cuda::FaultWord fault;
  };

  const Loaded& Prepared(cuda::Stream stream);
  const Loaded& LoadedIn(cuda::Context context);
  Loaded Load() const;

  const Plan plan_;
  const std::string cubin_;
  std::mutex mutex_;
  std::map<cuda::Context, Loaded> loaded_;  // entries are never removed
};

}  // namespace mpk
