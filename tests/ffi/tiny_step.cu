// A step for both back ends that shows what the handler passed: y = x + OFFSET, and a few observations.
// If x[0] is negative, it reports that stage 1 timed out on worker 3.
#include "launch.h"

struct Launch {
  mpk::LaunchHeader header;
  const float* x;
  float* y;
  unsigned* seen;  // timeout in ms, chaos seed, unwritten bytes in the arena
  unsigned char* arena;
#ifdef HAS_PEERS
  mpk::PeersHeader peers;
  unsigned* mailbox;
#endif
};

static void step(const Launch& launch) {
  unsigned unwritten = 0;
  for (int i = 0; i < ARENA_BYTES; ++i) {
    unwritten += launch.arena[i] == mpk::kUnwrittenByte;
    launch.arena[i] = 0;
  }
  launch.seen[0] = launch.header.timeout_ns / 1000000;
  launch.seen[1] = launch.header.chaos_seed;
  launch.seen[2] = unwritten;
#ifdef HAS_PEERS
  launch.seen[1] = launch.peers.launches;
  launch.seen[2] = ++*launch.mailbox;
#endif
  if (launch.x[0] < 0) *launch.header.fault = 1u << mpk::kFaultStageShift | 3;
  for (int i = 0; i < LENGTH; ++i) launch.y[i] = launch.x[i] + OFFSET;
}

#ifdef __CUDACC__
extern "C" __global__ void mpk_step(Launch launch) {
  if (blockIdx.x == 0 && threadIdx.x == 0) step(launch);
}
#else
extern "C" void mpk_work(const mpk::LaunchHeader* header) {
  const Launch& launch = *reinterpret_cast<const Launch*>(header);
  if (__atomic_exchange_n(launch.arena + ARENA_BYTES, 0, __ATOMIC_RELAXED) != 0) step(launch);
}
#endif
