// Running work on torch's thread pool, which Python hands over in stn_use_threads.
#pragma once

#include "common/portable.h"

namespace stn {

// The signatures of torch_parallel_for and torch_get_num_threads.
using RangeFunction = void (*)(i64 begin, i64 end, void* context);
using ParallelFor = int (*)(i64 begin, i64 end, i64 grain, RangeFunction body, void* context);
using CountThreads = int (*)(u32* count);

void use_threads(ParallelFor parallel_for, CountThreads count_threads);

// How many threads are worth waking for about this many CPU cycles of work.
int threads_for(double cycles);

void run_ranges(i64 count, int threads, RangeFunction body, void* context);

// Calls body(begin, end) on ranges that cover [0, count). Which thread gets a range varies from
// run to run, so results may depend on the item alone. Passes on std::bad_alloc.
template <class F>
void parallel_for(i64 count, int threads, F body) {
  const auto call = [](i64 begin, i64 end, void* context) {
    (*static_cast<F*>(context))(begin, end);
  };
  run_ranges(count, threads, call, &body);
}

// Where part i starts when [0, count) is cut into `parts` even parts.
inline i64 part_start(i64 count, i64 parts, i64 i) {
  return count / parts * i + smaller(i, count % parts);
}

// Into how many parts to cut each of `items` so that the threads share the work evenly.
inline i64 parts_per_item(i64 items, int threads, i64 most) {
  if (items % threads == 0 || items >= 4 * threads) return 1;
  i64 parts = 2;
  while (items * parts % threads != 0 && items * parts < 4 * threads) ++parts;
  return larger<i64>(smaller(parts, most), 1);
}

}  // namespace stn
