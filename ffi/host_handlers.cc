// Each takes the message, and an array that only gives it its place in the program. None can be captured in
// a graph.
#include "ffi/host_handlers.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>

#include "ffi/guarded.h"
#include "ffi/host_call.h"

namespace mpk {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

using Array = ffi::AnyBuffer;
using Result = ffi::Result<Array>;

Buffer BufferOf(const Array& array) { return {array.untyped_data(), array.size_bytes()}; }

void AnswerInPython(std::string_view message, Buffer reply) {
  const nb::gil_scoped_acquire gil;
  const nb::bytes text(message.data(), message.size());
  const auto function = [](const char* name) {
    return nb::object(nb::module_::import_("jax_mpk.runtime.host_call").attr(name));
  };
  try {
    const auto given = nb::cast<nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>(function("answer")(text));
    if (given.nbytes() != reply.bytes) Fail("a reply has ", given.nbytes(), " bytes, not ", reply.bytes);
    std::memcpy(reply.data, given.data(), reply.bytes);
  } catch (const nb::python_error& error) {
    // Caught here, since a KeyboardInterrupt can come before any `try`, and XLA would make it another error.
    std::memset(reply.data, 0, reply.bytes);
    function("note_failure")(text, error.value());
  }
}

ffi::Error PostOnCpu(Array, Array, Result, int64_t) { return ffi::Error::Success(); }

ffi::Error CollectOnCpu(Array message, Array, Result reply) {
  return Guarded([&] {
    AnswerInPython({static_cast<const char*>(message.untyped_data()), message.size_bytes()},
                   BufferOf(*reply));
  });
}

ffi::Error PrepareOnCuda(cuda::Stream stream, Array message, Array, Result, int64_t reply_bytes) {
  return Guarded([&] { PrepareToPost(stream, message.size_bytes(), reply_bytes); });
}

ffi::Error PostOnCuda(cuda::Stream stream, ffi::RunId run, Array message, Array, Result,
                      int64_t reply_bytes) {
  return Guarded([&] { Post(stream, run.run_id, BufferOf(message), reply_bytes); });
}

ffi::Error CollectOnCuda(cuda::Stream stream, ffi::RunId run, Array, Array, Result reply) {
  return Guarded([&] { Collect(stream, run.run_id, BufferOf(*reply), AnswerInPython); });
}

using Stream = ffi::PlatformStream<cuda::Stream>;

}  // namespace

#define MPK_ARRAYS Arg<Array>().Arg<Array>().Ret<Array>()
#define MPK_POSTED MPK_ARRAYS.Attr<int64_t>("reply_bytes")

XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCpuPost, PostOnCpu, ffi::Ffi::Bind().MPK_POSTED);
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCpuCollect, CollectOnCpu, ffi::Ffi::Bind().MPK_ARRAYS);
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaPrepareToPost, PrepareOnCuda,
                              ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().Ctx<Stream>().MPK_POSTED);
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaPost, PostOnCuda,
                              ffi::Ffi::Bind().Ctx<Stream>().Ctx<ffi::RunId>().MPK_POSTED);
XLA_FFI_DEFINE_HANDLER_SYMBOL(MpkCudaCollect, CollectOnCuda,
                              ffi::Ffi::Bind().Ctx<Stream>().Ctx<ffi::RunId>().MPK_ARRAYS);

}  // namespace mpk
