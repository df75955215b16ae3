// jax_mpk._native. Its Python types are in jax_mpk/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdio>
#include <cstdlib>

#include "ffi/cpu_pool.h"
#include "ffi/cuda_driver.h"
#include "ffi/cuda_kernel.h"
#include "ffi/handlers.h"
#include "ffi/host_handlers.h"
#include "ffi/step.h"

namespace nb = nanobind;

namespace {

nb::dict Stages(std::initializer_list<std::pair<const char*, XLA_FFI_Handler*>> handlers) {
  nb::dict stages;
  for (const auto& [stage, handler] : handlers) stages[stage] = nb::capsule(reinterpret_cast<void*>(handler));
  return stages;
}

nb::dict Registration(mpk::StateType type) {
  nb::dict registration;
  registration["type_id"] = nb::capsule(type.id);
  registration["type_info"] = nb::capsule(type.info);
  return registration;
}

struct Header {
  const char* name;  // relative to csrc/
  std::string_view text;
};

constexpr Header kHeaders[] = {
#include "embedded_headers.inc"
};

}  // namespace

NB_MODULE(_native, module) {
  using namespace mpk;
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  module.def("cpu_handlers",
             [] { return Stages({{"instantiate", MpkCpuInstantiate}, {"execute", MpkCpuExecute}}); });
  module.def("cuda_handlers", [] {
    return Stages({{"instantiate", MpkCudaInstantiate},
                   {"initialize", MpkCudaInitialize},
                   {"execute", MpkCudaExecute}});
  });
  module.def("cuda_rank_handlers", [] {
    return Stages({{"instantiate", MpkRanksInstantiate},
                   {"initialize", MpkRanksInitialize},
                   {"execute", MpkRanksExecute}});
  });
  module.def("host_handlers", [] {
    nb::dict platforms;
    platforms["cpu"] =
        nb::make_tuple(Stages({{"execute", MpkCpuPost}}), Stages({{"execute", MpkCpuCollect}}));
    platforms["CUDA"] =
        nb::make_tuple(Stages({{"initialize", MpkCudaPrepareToPost}, {"execute", MpkCudaPost}}),
                       Stages({{"execute", MpkCudaCollect}}));
    return platforms;
  });
  module.def("cpu_site_type", [] { return Registration(CpuSiteType()); });
  module.def("cuda_site_type", [] { return Registration(CudaSiteType()); });
  module.def("set_options", SetOptions);
  module.def("take_faults", TakeFaults, without_gil);
  module.def("fault_count", FaultCount);
  // Python's own exit handlers cannot change the status but by skipping the rest of its shutdown.
  module.def("fail_at_exit", [] {
    std::atexit([] {
      std::fflush(nullptr);
      std::_Exit(EXIT_FAILURE);
    });
  });

  module.attr("LAUNCH_CONTRACT") = kLaunchContract;
  module.def("headers", [] {
    nb::dict headers;
    for (const auto& [name, text] : kHeaders) headers[name] = nb::bytes(text.data(), text.size());
    return headers;
  });

  module.def("usable_cores", UsableCores);
  module.def("driver_version", cuda::DriverVersion, without_gil);
  module.def("require_driver_for", RequireDriverFor, without_gil);
  nb::class_<cuda::DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &cuda::DeviceInfo::name)
      .def_ro("arch", &cuda::DeviceInfo::arch)
      .def_ro("multiprocessors", &cuda::DeviceInfo::multiprocessors)
      .def_ro("shared_bytes", &cuda::DeviceInfo::shared_bytes)
      .def_ro("bandwidth", &cuda::DeviceInfo::bandwidth);
  module.def("describe_device", cuda::DescribeOrdinal, without_gil);
}
