// Runs a step's ranks on one GPU, each from its own thread and stream, through the library's own launcher.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "ffi/cuda_ranks.h"

namespace {

using namespace mpk;
using cuda::Check;

struct Card {
  Card(const Plan& plan, std::string_view cubin) : alone(plan, cubin), together(plan, cubin) {
    void* const library = cuda::driver().library;
    Imported<int(cuda::Context*, cuda::Device)> retain{library, "cuDevicePrimaryCtxRetain"};
    Imported<int(cuda::Stream*, unsigned)> create{library, "cuStreamCreate"};
    Check(retain(&context, 0), "find the card");
    const cuda::ScopedContext scope(context);
    for (int rank = 0; rank < plan.ranks; ++rank) Check(create(&streams.emplace_back(), 1), "make a stream");
  }

  CudaKernel alone;
  CudaRanks together;
  CudaSite site;
  cuda::Context context;
  std::vector<cuda::Stream> streams;
  int64_t runs = 0;
  std::string error;
};

// The ranks share one context's queue of launches, which one of them could otherwise fill.
class Pace {
 public:
  explicit Pace(int ranks) : done_(ranks) {}

  void Reach(int rank, int step) {
    std::unique_lock lock(mutex_);
    done_[rank] = step;
    changed_.notify_all();
    if (step != INT32_MAX)
      changed_.wait(lock, [&] { return *std::min_element(done_.begin(), done_.end()) >= step; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> done_;
};

}  // namespace

extern "C" {

Card* open_card(const char* labels, int arch, int workers, int threads, int shared_bytes, int ranks,
                size_t mailbox_bytes, const char* cubin, size_t cubin_bytes) {
  return new Card({labels, arch, workers, threads, shared_bytes, "", ranks, mailbox_bytes},
                  {cubin, cubin_bytes});
}

// `pointers` is [rank][step % 2][buffer]. A rank makes `steps[rank]` launches, and pauses before its last.
// Returns an error, or an empty text.
const char* run_card(Card* card, void** pointers, int buffers, size_t arena_bytes, const int* steps,
                     const double* pauses, uint64_t timeout_ns, uint64_t chaos_seed) {
  SetOptions(timeout_ns, chaos_seed);
  const int ranks = card->streams.size();
  const int64_t run = ++card->runs;
  std::vector<std::string> errors(ranks);
  Pace pace(ranks);
  const auto work = [&](int rank) {
    const cuda::ScopedContext scope(card->context);
    const cuda::Stream stream = card->streams[rank];
    try {
      for (int step = 0; step < steps[rank]; ++step) {
        pace.Reach(rank, step);
        if (step + 1 == steps[rank]) std::this_thread::sleep_for(std::chrono::duration<double>(pauses[rank]));
        void** const own = pointers + (rank * 2 + step % 2) * buffers;
        Launch launch(buffers);
        for (int at = 0; at + 1 < buffers; ++at) launch.Add(own[at]);
        launch.AddArena(own[buffers - 1], arena_bytes);
        ranks == 1 ? card->alone.Run(stream, launch)
                   : card->together.Run(card->site, run, {rank, stream}, launch);
      }
    } catch (const std::exception& error) {
      errors[rank] = error.what();
    }
    pace.Reach(rank, INT32_MAX);
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(work, rank);
  for (std::thread& thread : threads) thread.join();

  const cuda::ScopedContext scope(card->context);
  if (const int status = cuda::driver().CtxSynchronize()) errors.push_back(Concat("CUDA error ", status));
  for (std::string& fault : ranks == 1 ? card->alone.TakeFaults() : card->together.TakeFaults())
    errors.push_back(fault);
  card->error = *std::max_element(errors.begin(), errors.end());
  return card->error.c_str();
}
}
