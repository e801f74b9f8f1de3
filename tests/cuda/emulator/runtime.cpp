// Runs a kernel's blocks one after another, and a block's threads as coroutines.
//
// Blocks run in a random order. Within a block, a random thread runs until it ends, waits at a
// barrier or a shuffle, or yields before an atomic. The threads of a warp are therefore never in
// lockstep, and a result that depends on the order of threads changes with the seed.
#undef _FORTIFY_SOURCE  // the fortified longjmp refuses to switch stacks
#define _XOPEN_SOURCE 700
#define EMULATOR_RUNTIME

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "builtins.h"

Dim threadIdx, blockIdx, blockDim, gridDim;
unsigned long long emulator_atomics;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 256 << 10;

struct Range {
  uintptr_t begin, end;
};

// Threads that wait for each other.
struct Meeting {
  unsigned count;
  unsigned waiting[kMostThreads];
};

struct Thread {
  jmp_buf state;
  bool exists;
  unsigned shuffles;
  // The two slots alternate, because a thread may post a new value before the old one has been
  // read.
  unsigned long long posted[2];
};

Thread threads[kMostThreads];
Meeting block, warps[kMostThreads / kWarp];
unsigned ready[kMostThreads], ready_count, finished;
jmp_buf host;

void (*kernel)(void**);
void** arguments;
const Range* ranges;
unsigned range_count;
uint64_t random_state;
char problem[200];

uint64_t random_below(uint64_t n) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * n >> 32;
}

void report(const char* what) {
  if (problem[0]) return;
  snprintf(problem, sizeof problem, "%s, in thread %u of block (%u, %u)", what, threadIdx.x,
           blockIdx.x, blockIdx.y);
}

[[noreturn]] void run_another() {
  if (ready_count == 0) _longjmp(host, 1);
  unsigned& chosen = ready[random_below(ready_count)];
  threadIdx.x = chosen;
  chosen = ready[--ready_count];
  _longjmp(threads[threadIdx.x].state, 1);
}

__attribute__((noinline)) void suspend() {
  if (!_setjmp(threads[threadIdx.x].state)) run_another();
}

void meet(Meeting& meeting, unsigned size) {
  meeting.waiting[meeting.count++] = threadIdx.x;
  if (meeting.count == size) {
    while (meeting.count) ready[ready_count++] = meeting.waiting[--meeting.count];
  }
  suspend();
}

// ucontext is used only to create the stacks. Its switches each cost a system call, so later
// switches use _longjmp.
void thread_main() {
  for (suspend();; suspend()) {
    kernel(arguments);
    ++finished;
  }
}

void create_thread(unsigned number) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes - number % 64 * 64;  // avoids cache conflicts
  makecontext(&context, thread_main, 0);
  threadIdx.x = number;
  threads[number].exists = true;
  if (!_setjmp(host)) setcontext(&context);
}

void run_block() {
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (!threads[t].exists) create_thread(t);
    threads[t].shuffles = 0;
  }
  for (unsigned t = 0; t < blockDim.x; ++t) ready[ready_count++] = t;
  finished = 0;
  if (!_setjmp(host)) run_another();
  if (finished == blockDim.x) return;

  report("a barrier or shuffle that not all threads reach");
  for (Thread& thread : threads) thread.exists = false;
  for (Meeting& warp : warps) warp.count = 0;
  block.count = 0;
}

}  // namespace

void emulator_barrier() { meet(block, blockDim.x); }

unsigned long long emulator_shuffle(unsigned mask, unsigned long long value, int lane) {
  if (mask != 0xffffffff || lane < 0 || lane >= int(kWarp)) report("a partial shuffle");
  const unsigned self = threadIdx.x, turn = threads[self].shuffles++ % 2;
  threads[self].posted[turn] = value;
  meet(warps[self / kWarp], kWarp);
  return threads[self / kWarp * kWarp + lane % kWarp].posted[turn];
}

void emulator_yield() {
  ++emulator_atomics;
  if (random_below(16) > 0) return;
  ready[ready_count++] = threadIdx.x;
  suspend();
}

bool emulator_allows(const void* pointer, unsigned long bytes, bool writes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (address & (bytes - 1)) {
    report("a misaligned access");
    return false;
  }
  for (unsigned i = 0; i < range_count; ++i) {
    if (address >= ranges[i].begin && address + bytes <= ranges[i].end) return true;
  }
  report(writes ? "a write outside the tensors" : "a read outside the tensors");
  return false;
}

// Runs the last `most_blocks` blocks of a launch. Returns the first error message, or "" on
// success.
extern "C" const char* emulator_launch(void (*entry)(void**), void** kernel_params, unsigned grid_x,
                                       unsigned grid_y, unsigned block_x, const Range* tensors,
                                       unsigned tensor_count, uint64_t seed, uint64_t most_blocks) {
  if (!grid_x || grid_x >> 31 || !grid_y || grid_y > 65535 || !block_x || block_x > kMostThreads) {
    return "a launch shape that CUDA refuses";
  }
  kernel = entry;
  arguments = kernel_params;
  ranges = tensors;
  range_count = tensor_count;
  random_state = seed;
  gridDim = {grid_x, grid_y};
  blockDim = {block_x, 1};
  problem[0] = 0;

  // Stepping by a large prime from a random start visits every block exactly once.
  const uint64_t all = 1ull * grid_x * grid_y, blocks = all < most_blocks ? all : most_blocks;
  uint64_t next = random_below(blocks);
  for (uint64_t done = 0; done < blocks && !problem[0]; ++done) {
    next = (next + 2305843009213693951ull) % blocks;
    const uint64_t number = all - blocks + next;
    blockIdx = {unsigned(number % grid_x), unsigned(number / grid_x)};
    run_block();
  }
  return problem;
}
