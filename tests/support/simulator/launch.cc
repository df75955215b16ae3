// Follows an emitted source. It gives the CUDA kernel the CPU back end's entry point.
#include <pthread.h>

extern "C" __attribute__((visibility("default"))) void mpk_work(const mpk::LaunchHeader* header) {
  using namespace mpk;
  static_assert(kRanks == 1);
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static const Launch* launch;
  pthread_mutex_lock(&mutex);
  launch = reinterpret_cast<const Launch*>(header);
  // Several threads come with each launch, and the first runs it all. A GPU leaves this byte alone.
  char& is_unclaimed = launch->buffers[kBuffers - 1][kProgressAt];
  if (is_unclaimed) {
    is_unclaimed = false;
    const u32 shared_bytes = kPointersAt + kBuffers * sizeof(char*);
    simulator::run([] { mpk_step(*launch); }, kWorkers, kThreads + kLoaders, shared_bytes,
                   header->chaos_seed);
  }
  pthread_mutex_unlock(&mutex);
}
