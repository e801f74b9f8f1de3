#include "cpu/threads.h"

#include <atomic>
#include <new>
#include <vector>

namespace stn {
namespace {

ParallelFor pool_run = nullptr;
CountThreads pool_size = nullptr;

// The minimum work per thread, in CPU cycles (a few microseconds). With less work than this, waking
// a thread costs more time than it saves.
constexpr double kCyclesPerThread = 12000;
constexpr i64 kRangesPerThread = 8;

// One parallel loop, with a queue of index ranges for each thread. A thread empties its own queue
// first, so that the same part of a tensor stays in the same core's cache between calls. It then
// takes ranges from the queues of slower threads.
struct Job {
  struct alignas(64) Queue {
    std::atomic<i64> taken{0};
  };

  i64 count, ranges_per_queue;
  RangeFunction body;
  void* context;
  std::vector<Queue> queues;
  std::atomic<bool> out_of_memory{false};

  void work(i64 own) {
    const i64 threads = i64(queues.size());
    for (i64 visited = 0; visited < threads; ++visited) {
      // Divide the indices among the queues first, so that their lengths differ by at most 1.
      const i64 queue = (own + visited) % threads, first = part_start(count, threads, queue),
                length = part_start(count, threads, queue + 1) - first;
      for (i64 next; (next = queues[queue].taken++) < ranges_per_queue;) {
        const i64 begin = first + part_start(length, ranges_per_queue, next),
                  end = first + part_start(length, ranges_per_queue, next + 1);
        if (begin < end) body(begin, end, context);
      }
    }
  }
};

}  // namespace

void use_threads(ParallelFor parallel_for, CountThreads count_threads) {
  pool_run = parallel_for;
  pool_size = count_threads;
}

int threads_for(double cycles) {
  u32 available = 1;
  if (cycles < 2 * kCyclesPerThread || !pool_size || pool_size(&available) != 0) return 1;
  return int(larger(smaller(double(available), cycles / kCyclesPerThread), 1.0));
}

void run_ranges(i64 count, int threads, RangeFunction body, void* context) {
  if (count <= 0) return;
  if (threads <= 1 || count == 1) return body(0, count, context);

  const i64 queues = smaller<i64>(threads, count);
  Job job{count, smaller(kRangesPerThread, ceil_div(count, queues)), body, context,
          std::vector<Job::Queue>(queues)};
  const auto work = [](i64 begin, i64, void* pointer) {
    Job& job = *static_cast<Job*>(pointer);
    try {
      job.work(begin);
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  // If torch's thread pool reports an error, the calling thread does the remaining work.
  if (pool_run(0, queues, 1, work, &job) != 0) work(0, 0, &job);
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace stn
