#include "cpu/threads.h"

#include <atomic>
#include <new>
#include <vector>

namespace stn {
namespace {

ParallelFor pool_run = nullptr;
CountThreads pool_size = nullptr;

// A few microseconds: less than this per thread, and waking it costs more than it saves.
constexpr double kCyclesPerThread = 12000;
constexpr i64 kRangesPerThread = 8;

// Each thread works through its own share first, which keeps a tensor in the cache that last held
// it, and then helps with the shares of slower threads.
struct Job {
  struct alignas(64) Share {
    std::atomic<i64> taken{0};
  };

  i64 count, ranges_per_share;
  RangeFunction body;
  void* context;
  std::vector<Share> shares;
  std::atomic<bool> out_of_memory{false};

  void work(i64 own) {
    const i64 threads = i64(shares.size()), ranges = threads * ranges_per_share;
    for (i64 turn = 0; turn < threads; ++turn) {
      const i64 share = (own + turn) % threads;
      for (i64 next; (next = shares[share].taken++) < ranges_per_share;) {
        const i64 range = share * ranges_per_share + next;
        const i64 begin = part_start(count, ranges, range),
                  end = part_start(count, ranges, range + 1);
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

  const i64 shares = smaller<i64>(threads, count);
  Job job{count, smaller(kRangesPerThread, ceil_div(count, shares)), body, context,
          std::vector<Job::Share>(shares)};
  const auto work = [](i64 begin, i64, void* pointer) {
    Job& job = *static_cast<Job*>(pointer);
    try {
      job.work(begin);
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  // If the pool fails, this thread does what is left.
  if (pool_run(0, shares, 1, work, &job) != 0) work(0, 0, &job);
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace stn
