// jax_mpk._native. Its Python types are in jax_mpk/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/cache.h"
#include "ffi/cpu_compiler.h"
#include "ffi/cpu_pool.h"
#include "ffi/cuda_driver.h"
#include "ffi/handlers.h"
#include "ffi/headers.h"
#include "ffi/nvrtc.h"
#include "ffi/step.h"

namespace nb = nanobind;

namespace {

nb::dict Stages(std::initializer_list<std::pair<const char*, XLA_FFI_Handler*>> handlers) {
  nb::dict stages;
  for (const auto& [stage, handler] : handlers) stages[stage] = nb::capsule(reinterpret_cast<void*>(handler));
  return stages;
}

nb::bytes Bytes(const std::string& data) { return nb::bytes(data.data(), data.size()); }

template <typename Body>
auto WithoutGil(Body body) {
  const nb::gil_scoped_release released;
  return body();
}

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
  module.def("set_options", SetOptions);
  module.def("take_faults", TakeFaults, without_gil);

  module.def("headers", [] {
    nb::dict headers;
    for (const Header& header : Headers()) headers[header.name.c_str()] = Bytes(header.text);
    return headers;
  });
  module.def("headers_digest", HeadersDigest);
  module.def("set_nvrtc_candidates", SetNvrtcCandidates);
  module.def("compile_cuda", [](const std::string& source, int arch) {
    const Cubin cubin = WithoutGil([&] { return CompileCuda(source, arch); });
    return std::pair(Bytes(cubin.image), Bytes(cubin.log));
  });
  module.def("compilation_count", CompilationCount);

  module.def("cache_folder", [] { return Bytes(CacheFolder()); });
  module.def("cache_get", [](const std::string& key) -> std::optional<nb::bytes> {
    const auto value = WithoutGil([&] { return CacheGet(key); });
    return value ? std::optional(Bytes(*value)) : std::nullopt;
  });
  module.def("cache_put", [](const std::string& key, const nb::bytes& value) {
    const std::string_view data(value.c_str(), value.size());
    return WithoutGil([&] { return CachePut(key, data); });
  });

  module.def("usable_cores", UsableCores);
  module.def("cpu_compiler_version", CpuCompilerVersion, without_gil);
  module.def("nvrtc_version", NvrtcVersion, without_gil);
  module.def("driver_version", cuda::DriverVersion, without_gil);
  nb::class_<cuda::DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &cuda::DeviceInfo::name)
      .def_ro("arch", &cuda::DeviceInfo::arch)
      .def_ro("multiprocessors", &cuda::DeviceInfo::multiprocessors)
      .def_ro("shared_bytes", &cuda::DeviceInfo::shared_bytes)
      .def_ro("bandwidth", &cuda::DeviceInfo::bandwidth);
  module.def("describe_device", cuda::DescribeOrdinal, without_gil);
}
