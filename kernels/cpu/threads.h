// Runs work on torch's thread pool. To give the kernels access to that pool, the Python code calls
// stn_use_threads with pointers to torch's threading functions.
#pragma once

#include "common/portable.h"

namespace stn {

// The function types of torch_parallel_for and torch_get_num_threads.
using RangeFunction = void (*)(i64 begin, i64 end, void* context);
using ParallelFor = int (*)(i64 begin, i64 end, i64 grain, RangeFunction body, void* context);
using CountThreads = int (*)(u32* count);

void use_threads(ParallelFor parallel_for, CountThreads count_threads);

// Returns the number of threads to use for work that takes about `cycles` CPU cycles in total.
int threads_for(double cycles);

void run_ranges(i64 count, int threads, RangeFunction body, void* context);

// Calls body(begin, end) in parallel, on ranges that together cover [0, count). The assignment of
// ranges to threads varies between calls, so results must not depend on it. If `body` throws
// std::bad_alloc, the exception is rethrown in the calling thread.
template <class F>
void parallel_for(i64 count, int threads, F body) {
  const auto call = [](i64 begin, i64 end, void* context) {
    (*static_cast<F*>(context))(begin, end);
  };
  run_ranges(count, threads, call, &body);
}

// Returns the first index of part i when [0, count) is divided into `parts` nearly equal parts.
inline i64 part_start(i64 count, i64 parts, i64 i) {
  return count / parts * i + smaller(i, count % parts);
}

// Returns the number of parts into which each of `items` work items should be split, so that all
// threads get a similar amount of work. The result is capped at `limit`, but is always at least 1.
inline i64 parts_per_item(i64 items, int threads, i64 limit) {
  if (items % threads == 0 || items >= 4 * threads) return 1;
  i64 parts = 2;
  while (items * parts % threads != 0 && items * parts < 4 * threads) ++parts;
  return larger<i64>(smaller(parts, limit), 1);
}

}  // namespace stn
