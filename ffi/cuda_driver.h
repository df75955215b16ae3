// The part of the CUDA driver API that the handler uses, declared here so that no toolkit is needed.
#pragma once

#include <cstddef>
#include <string>

#include "ffi/dynamic_library.h"

namespace mpk::cuda {

using Context = struct ContextHandle*;
using Event = struct EventHandle*;
using Function = struct FunctionHandle*;
using Module = struct ModuleHandle*;
using Stream = struct StreamHandle*;
using Device = int;
using DevicePointer = unsigned long long;

enum DeviceAttribute : int {
  kMultiprocessorCount = 16,
  kMemoryClockKilohertz = 36,
  kMemoryBusBits = 37,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kCooperativeLaunch = 95,
  kSharedBytesOptIn = 97,
};

enum FunctionAttribute : int {
  kMaxThreadsPerBlock = 0,
  kStaticSharedBytes = 1,
  kMaxDynamicSharedBytes = 8,
};

constexpr unsigned kHostAllocPortable = 1;
constexpr unsigned kHostAllocDeviceMap = 2;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kCaptureStatusNone = 0;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kPeerAccessAlreadyEnabled = 704;

// Each function returns 0 on success. The suffixes pin the signatures across driver releases.
struct Driver {
  void* library;
  Imported<int(unsigned)> Init{library, "cuInit"};
  Imported<int(int*)> DriverGetVersion{library, "cuDriverGetVersion"};
  Imported<int(int, const char**)> GetErrorName{library, "cuGetErrorName"};
  Imported<int(int, const char**)> GetErrorString{library, "cuGetErrorString"};
  Imported<int(Device*, int)> DeviceGet{library, "cuDeviceGet"};
  Imported<int(char*, int, Device)> DeviceGetName{library, "cuDeviceGetName"};
  Imported<int(int*, DeviceAttribute, Device)> DeviceGetAttribute{library, "cuDeviceGetAttribute"};
  Imported<int(int*, Device, Device)> DeviceCanAccessPeer{library, "cuDeviceCanAccessPeer"};
  Imported<int(Context, unsigned)> CtxEnablePeerAccess{library, "cuCtxEnablePeerAccess"};
  Imported<int(Context*)> CtxGetCurrent{library, "cuCtxGetCurrent"};
  Imported<int(Context)> CtxSetCurrent{library, "cuCtxSetCurrent"};
  Imported<int(Device*)> CtxGetDevice{library, "cuCtxGetDevice"};
  Imported<int()> CtxSynchronize{library, "cuCtxSynchronize"};
  Imported<int(Stream, Context*)> StreamGetCtx{library, "cuStreamGetCtx"};
  Imported<int(Stream, int*)> StreamIsCapturing{library, "cuStreamIsCapturing"};
  Imported<int(Stream)> StreamSynchronize{library, "cuStreamSynchronize"};
  Imported<int(Event*, unsigned)> EventCreate{library, "cuEventCreate"};
  Imported<int(Event, Stream)> EventRecord{library, "cuEventRecord"};
  Imported<int(Event)> EventSynchronize{library, "cuEventSynchronize"};
  Imported<int(int*)> ThreadExchangeStreamCaptureMode{library, "cuThreadExchangeStreamCaptureMode"};
  Imported<int(Module*, const void*)> ModuleLoadData{library, "cuModuleLoadData"};
  Imported<int(Module)> ModuleUnload{library, "cuModuleUnload"};
  Imported<int(Function*, Module, const char*)> ModuleGetFunction{library, "cuModuleGetFunction"};
  Imported<int(int*, FunctionAttribute, Function)> FuncGetAttribute{library, "cuFuncGetAttribute"};
  Imported<int(Function, FunctionAttribute, int)> FuncSetAttribute{library, "cuFuncSetAttribute"};
  Imported<int(Function, size_t, size_t*, size_t*)> FuncGetParamInfo{library, "cuFuncGetParamInfo"};
  Imported<int(int*, Function, int, size_t)> MaxActiveBlocksPerMultiprocessor{
      library, "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Imported<int(DevicePointer*, size_t)> MemAlloc{library, "cuMemAlloc_v2"};
  Imported<int(void**, size_t, unsigned)> MemHostAlloc{library, "cuMemHostAlloc"};
  Imported<int(DevicePointer*, void*, unsigned)> MemHostGetDevicePointer{library,
                                                                         "cuMemHostGetDevicePointer_v2"};
  Imported<int(void*, DevicePointer, size_t, Stream)> MemcpyDtoHAsync{library, "cuMemcpyDtoHAsync_v2"};
  Imported<int(DevicePointer, const void*, size_t, Stream)> MemcpyHtoDAsync{library, "cuMemcpyHtoDAsync_v2"};
  Imported<int(DevicePointer, unsigned char, size_t, Stream)> MemsetD8Async{library, "cuMemsetD8Async"};
  Imported<int(Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
               void**)>
      LaunchCooperativeKernel{library, "cuLaunchCooperativeKernel"};
};

// Fails if there is no driver.
const Driver& driver();

// Fails, saying what could not be done, unless `status` is success.
void Check(int status, const char* action);

// The newest CUDA release that the driver supports, as in 13000.
int DriverVersion();

struct DeviceInfo {
  std::string name;
  int arch;
  int multiprocessors;
  int shared_bytes;
  double bandwidth;  // nominal, in bytes a second; 0 if the driver does not say
  bool cooperative;
};

DeviceInfo Describe(Device device);
DeviceInfo DescribeOrdinal(int ordinal);

Context ContextOf(Stream stream);

// Makes a context current on this thread until the end of the scope.
class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  ScopedContext(const ScopedContext&) = delete;
  ~ScopedContext();

 private:
  Context context_, previous_ = nullptr;
};

// Loading and allocating would otherwise break a graph capture that any thread has under way.
class ScopedRelaxedCapture {
 public:
  ScopedRelaxedCapture() { Check(driver().ThreadExchangeStreamCaptureMode(&mode_), "set the capture mode"); }
  ~ScopedRelaxedCapture() { driver().ThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kCaptureModeRelaxed;
};

// Host memory in which a kernel leaves its fault.
struct FaultWord {
  unsigned *on_host, *on_device;

  static FaultWord Allocate();
  bool IsSet() const;
  // Of several threads that saw a fault, one gets it.
  unsigned Take() const;
};

}  // namespace mpk::cuda
