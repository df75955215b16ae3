#include "tests/ffi/fake_driver.h"

#include <cstdint>
#include <cstring>
#include <mutex>

#include "csrc/launch.h"

FakeDriver fake;
thread_local void* FakeDriver::current_context = nullptr;

namespace {

constexpr int kInvalidValue = 1, kInvalidContext = 201, kPeerAccessAlreadyEnabled = 704,
              kIllegalInCapture = 900;
std::recursive_mutex mutex;
int reserved_shared_bytes = 48 * 1024;

int CardOf(void* context) { return reinterpret_cast<intptr_t>(context); }

int Record(const char* call, bool allowed_in_capture) {
  const std::lock_guard lock(mutex);
  fake.calls += call;
  if (!fake.current_context) return kInvalidContext;
  return fake.capturing && !allowed_in_capture ? kIllegalInCapture : 0;
}

template <typename T, typename Value>
int Give(T* out, Value value) {
  *out = value;
  return 0;
}

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) { return Give(version, fake.version); }
int cuGetErrorName(int, const char** name) { return Give(name, "FAKE"); }
int cuGetErrorString(int, const char** text) { return Give(text, "refused"); }
int cuDeviceGetName(char* name, int size, int) { return std::strncpy(name, "Fake card", size), 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  // Not static: ThreadSanitizer cannot see the guard of one here.
  const std::map<int, int> card = {{16, 132}, {36, 2619000}, {37, 5120},  {75, 9},
                                   {76, 0},   {95, 1},       {97, 232448}};
  return Give(value, card.at(which));
}

int cuCtxGetCurrent(void** context) { return Give(context, fake.current_context); }
int cuCtxSetCurrent(void* context) { return Give(&fake.current_context, context); }
int cuCtxGetDevice(int* device) {
  return fake.current_context ? Give(device, CardOf(fake.current_context)) : kInvalidContext;
}
int cuDeviceCanAccessPeer(int* can, int from, int to) {
  return Give(can, !fake.unreachable.count({from, to}));
}
int cuCtxEnablePeerAccess(void* peer, unsigned flags) {
  const std::lock_guard lock(mutex);
  if (!fake.current_context || peer == fake.current_context) return kInvalidContext;
  if (flags || fake.peer_status) return flags ? kInvalidValue : fake.peer_status;
  return fake.peers.insert({CardOf(fake.current_context), CardOf(peer)}).second ? 0
                                                                                : kPeerAccessAlreadyEnabled;
}
int cuCtxSynchronize() { return Record("wait ", false); }
int cuStreamGetCtx(void* stream, void** context) { return Give(context, stream); }
int cuStreamIsCapturing(void*, int* status) { return Give(status, fake.capturing); }
int cuStreamSynchronize(void*) { return Record("wait ", false); }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }

int cuModuleLoadData(void** module, const void* image) {
  const std::lock_guard lock(mutex);
  fake.image = image;
  return ++fake.modules, *module = &fake, Record("load ", false);
}
int cuModuleUnload(void*) { return --fake.modules, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return std::strcmp(name, "mpk_step") ? kInvalidValue : Give(function, module);
}
int cuFuncGetAttribute(int* value, int which, void*) { return Give(value, which == 0 ? 512 : 16); }
int cuFuncSetAttribute(void*, int which, int value) {
  const std::lock_guard lock(mutex);
  return which == 8 ? Give(&reserved_shared_bytes, value) : kInvalidValue;
}
int cuFuncGetParamInfo(void*, size_t, size_t*, size_t* size) { return Give(size, fake.parameter_bytes); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void*, int, size_t) {
  return Give(blocks, fake.blocks_an_sm);
}

int cuMemAlloc_v2(void** data, size_t size) {
  const std::lock_guard lock(mutex);
  *data = std::memset(new char[size], 0x55, size);
  fake.owners[*data] = CardOf(fake.current_context);
  return Record("mailbox ", false);
}
int cuMemHostAlloc(void** host, size_t size, unsigned) {
  return *host = new char[size], Record("allocate ", false);
}
int cuEventCreate(void** event, unsigned) { return *event = new char, Record("event ", false); }
int cuEventRecord(void*, void*) { return Record("record ", false); }
int cuEventSynchronize(void*) { return Record("await ", false); }
int cuMemcpyDtoHAsync_v2(void* host, void* device, size_t size, void*) {
  return std::memcpy(host, device, size), Record("down ", false);
}
int cuMemcpyHtoDAsync_v2(void* device, void* host, size_t size, void*) {
  return std::memcpy(device, host, size), Record("up ", false);
}
int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned) { return Give(device, host); }
int cuMemsetD8Async(void* data, unsigned char byte, size_t size, void*) {
  return std::memset(data, byte, size), Record("clear ", true);
}
int cuLaunchCooperativeKernel(void*, unsigned grid, unsigned, unsigned, unsigned block, unsigned, unsigned,
                              unsigned shared_bytes, void*, void** parameters) {
  const std::lock_guard lock(mutex);
  if (static_cast<int>(shared_bytes) > reserved_shared_bytes) return kInvalidValue;
  const auto* header = static_cast<mpk::LaunchHeader*>(parameters[0]);
  if (fake.fault_to_write != mpk::kNoFault) *header->fault = fake.fault_to_write;
  fake.fault_to_write = mpk::kNoFault;
  fake.grid = grid, fake.block = block, fake.shared_bytes = shared_bytes;
  std::memcpy(&fake.first_pointer, header + 1, sizeof(void*));
  const auto* bytes = static_cast<char*>(parameters[0]);
  fake.last_parameters[CardOf(fake.current_context)].assign(bytes, bytes + fake.parameter_bytes);
  return Record("launch ", true);
}
}
