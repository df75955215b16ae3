// A grid's threads as fibers of one host thread. A warp runs as far ahead of the others as its waits allow.
#pragma once

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "types.h"

namespace simulator {

using mpk::u32, mpk::u64;

constexpr u32 kSharedAt = 1024;  // the hardware keeps the first addresses of shared memory
constexpr size_t kStackBytes = 48 << 10;

[[noreturn]] inline void fail(const char* fault) {
  fprintf(stderr, "The simulated GPU stopped: %s.\n", fault);
  abort();
}

// The standard containers would double the time to compile.
template <class T>
struct Queue {
  T* items;
  int size, room;

  void push(const T& item) {
    if (size == room) items = static_cast<T*>(realloc(items, (room = 2 * room + 8) * sizeof(T)));
    items[size++] = item;
  }

  void drop(int count) { memmove(items, items + count, (size -= count) * sizeof(T)); }
};

// Work that the hardware does while its thread goes on. Here it is done as late as the program allows.
struct Deferred {
  void (*run)(const Deferred&);  // none ends a group
  void* to;
  u64 words[4];
};

enum class State { kUnborn, kReady, kSpinning, kWaiting, kDone };

struct Thread {
  jmp_buf registers;
  State state;
  u32 index, mask;
  const void* meeting;
  const void* offered;
  Queue<Deferred> copies, products;
};

struct Block {
  Thread* threads;
  char *shared, *stacks;
  u32 index, arrived[2];
  Queue<Deferred> landings;  // copies that a barrier announces, and their arrivals at it
};

struct Grid {
  void (*kernel)();
  jmp_buf scheduler;
  ucontext_t blank;
  u32 threads, shared_bytes;
  u64 events, idle_rounds, seed;
};

static Grid grid;
static Block* block;
static Thread* thread;

inline void pause(State state) {
  thread->state = state;
  if (!_setjmp(thread->registers)) _longjmp(grid.scheduler, 1);
}

// Waits for the lanes in `mask`. The last to come calls `combine` with what each has offered.
template <class T, class Combine>
void meet(u32 mask, T& offered, Combine combine) {
  static const char kind = 0;
  Thread* const lanes = thread - thread->index % 32;
  ++grid.events;
  if (!(mask >> thread->index % 32 & 1)) fail("a lane is not in its own mask");
  thread->mask = mask, thread->meeting = &kind, thread->offered = &offered;
  for (int lane = 31; lane >= 0; --lane) {
    const Thread& other = lanes[lane];
    if (mask >> lane & 1 && !(other.meeting && other.mask == mask)) return pause(State::kWaiting);
  }
  T* all[32] = {};
  for (int lane = 0; lane < 32; ++lane) {
    if (!(mask >> lane & 1)) continue;
    if (lanes[lane].meeting != &kind) fail("a warp's lanes meet at different instructions");
    all[lane] = static_cast<T*>(const_cast<void*>(lanes[lane].offered));
    lanes[lane].meeting = nullptr, lanes[lane].state = State::kReady;
  }
  combine(all);
  pause(State::kReady);  // so that lanes always come in one order, and few look past the last
}

inline void synchronise(int barrier, u32 count) {
  ++grid.events;
  if (++block->arrived[barrier] < count) return pause(State::kWaiting);
  block->arrived[barrier] = 0;
  for (u32 at = 0; at < count; ++at) block->threads[at].state = State::kReady;
  pause(State::kReady);
}

inline void finish(Queue<Deferred>& queue, int count) {
  for (int at = 0; at < count; ++at) {
    if (queue.items[at].run) queue.items[at].run(queue.items[at]);
  }
  queue.drop(count);
}

inline void finish_groups(Queue<Deferred>& queue, int pending) {
  int count = queue.size;
  while (count > 0 && (queue.items[count - 1].run || pending-- > 0)) --count;
  finish(queue, count);
}

inline void live() {
  grid.kernel();
  if (thread->products.size) fail("a thread ends with products under way");
  ++grid.events;
  pause(State::kDone);
}

inline void resume(Thread& next) {
  thread = &next;
  if (_setjmp(grid.scheduler)) return;
  if (thread->state != State::kUnborn) _longjmp(thread->registers, 1);
  thread->state = State::kReady;
  ucontext_t start = grid.blank;
  start.uc_stack = {block->stacks + thread->index * kStackBytes, 0, kStackBytes};
  makecontext(&start, live, 0);
  setcontext(&start);
}

template <class Step>
bool until_idle(Step step) {
  const u64 first = grid.events;
  for (u64 before = first - 1; before != grid.events;) before = grid.events, step();
  return grid.events != first;
}

inline u32 draw(u32 count) { return ((grid.seed = grid.seed * 6364136223846793005ull + 1) >> 33) % count; }

inline void run_block() {
  const u32 warps = grid.threads / 32;
  until_idle([&] {
    const u64 before = grid.events;
    for (u32 turn = 0, first = draw(warps); turn < warps; ++turn) {
      Thread* const lanes = block->threads + (first + turn) % warps * 32;
      until_idle([&] {
        for (int lane = 0; lane < 32; ++lane) {
          const State state = lanes[lane].state;
          grid.events += state == State::kReady || state == State::kUnborn;
          if (state != State::kWaiting && state != State::kDone) resume(lanes[lane]);
        }
      });
    }
    if (grid.events == before && block->landings.size)
      ++grid.events, finish(block->landings, block->landings.size);
  });
}

inline void run(void (*kernel)(), u32 count, u32 threads, u32 shared_bytes, u64 seed) {
  grid.kernel = kernel, grid.threads = threads, grid.shared_bytes = shared_bytes, grid.seed = seed;
  getcontext(&grid.blank);
  const size_t stack_bytes = threads * kStackBytes, bytes = stack_bytes + shared_bytes;
  Block* const blocks = static_cast<Block*>(calloc(count, sizeof(Block)));
  for (u32 index = 0; index < count; ++index) {
    void* const memory =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fail("there is no memory for its stacks");
    char* const stacks = static_cast<char*>(memory);
    blocks[index] = {static_cast<Thread*>(calloc(threads, sizeof(Thread))), stacks + stack_bytes, stacks,
                     index};
    memset(blocks[index].shared, 0xFF, shared_bytes);
    for (u32 at = 0; at < threads; ++at) blocks[index].threads[at].index = at;
  }
  for (bool is_spinning = true; is_spinning; ++grid.idle_rounds) {
    until_idle([&] {
      for (u32 turn = 0, first = draw(count); turn < count; ++turn)
        block = blocks + (first + turn) % count, run_block();
    });
    bool is_waiting = is_spinning = false;
    for (u32 at = 0; at < count * threads; ++at) {
      const State state = blocks[at / threads].threads[at % threads].state;
      is_spinning |= state == State::kSpinning, is_waiting |= state == State::kWaiting;
    }
    if (is_waiting && !is_spinning) fail("threads wait at a barrier that the others never reach");
  }
  for (Block* own = blocks; own < blocks + count; ++own) {
    for (u32 at = 0; at < threads; ++at)
      free(own->threads[at].copies.items), free(own->threads[at].products.items);
    free(own->threads), free(own->landings.items), munmap(own->stacks, bytes);
  }
  free(blocks);
}

}  // namespace simulator
